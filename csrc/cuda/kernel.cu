#include "cuda/kernel.h"

namespace tokenfeed {
namespace {

constexpr unsigned kThreads = 256;

__global__ void expand(const Expander expander) {
  const std::uint64_t index = std::uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < expander.size()) expander(index);
}

}  // namespace

const char* launch_expansion(const Expander& expander, void* stream) {
  const auto blocks = static_cast<unsigned>((expander.size() + kThreads - 1) / kThreads);
  expand<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(expander);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace tokenfeed
