#include "prefetch/cpu_avoider.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <string_view>
#include <vector>

// Only speed depends on the calls in this file, so their failure is no error.
namespace tokenfeed {
namespace {

bool is_turned_off() {
  const char* const setting = std::getenv("TOKENFEED_AFFINITY");
  return setting != nullptr && std::string_view(setting) == "0";
}

/// The CPUs of each of OpenMP's places, if the environment asks OpenMP to bind threads. OpenMP
/// makes its places from the CPUs that the process had at its start, of which no other record is
/// left.
std::vector<cpu_set_t> openmp_places() {
  const auto settings = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  if (std::ranges::none_of(settings, [](const char* name) { return std::getenv(name); })) return {};
  const auto find = [](const char* name) { return dlsym(RTLD_DEFAULT, name); };
  const auto count = reinterpret_cast<int (*)()>(find("omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(find("omp_get_place_num_procs"));
  const auto cpus_of = reinterpret_cast<void (*)(int, int*)>(find("omp_get_place_proc_ids"));
  std::vector<cpu_set_t> places;
  for (int place = 0; count && size_of && cpus_of && place < count(); ++place) {
    std::vector<int> cpus(static_cast<std::size_t>(size_of(place)));
    cpus_of(place, cpus.data());
    cpu_set_t& set = places.emplace_back();
    for (const int cpu : cpus) CPU_SET(static_cast<std::size_t>(cpu), &set);
  }
  return places;
}

}  // namespace

u64 count_allowed_cpus() {
  cpu_set_t found;
  if (sched_getaffinity(0, sizeof found, &found) != 0) return kUnlimited;
  return static_cast<u64>(CPU_COUNT(&found));
}

CpuAvoider::CpuAvoider() : is_off_(is_turned_off()) {
  cpu_set_t found;
  if (is_off_ || sched_getaffinity(0, sizeof found, &found) != 0) return;
  // OpenMP binds the main thread to its first place. Any other CPUs are someone else's choice.
  const std::vector<cpu_set_t> places = openmp_places();
  if (places.empty() || !CPU_EQUAL(&found, &places[0])) return;
  for (const cpu_set_t& place : places) CPU_OR(&found, &found, &place);
  sched_setaffinity(0, sizeof found, &found);
}

void CpuAvoider::avoid(int cpu) {
  if (is_off_ || cpu == asked_) return;
  asked_ = cpu;
  cpu_set_t found;
  cpu_set_t main_threads;
  if (sched_getaffinity(0, sizeof found, &found) != 0) return;
  if (sched_getaffinity(getpid(), sizeof main_threads, &main_threads) != 0) return;
  // If this thread's CPUs are not those that we chose, someone else has set them, so they are the
  // new `allowed_`. They also are if the main thread has the same ones: `taskset --all-tasks` may
  // have given the whole process the very set that we chose.
  if (!CPU_EQUAL(&found, &narrowed_) || CPU_EQUAL(&found, &main_threads)) allowed_ = found;
  narrowed_ = allowed_;
  if (cpu >= 0 && CPU_COUNT(&allowed_) > 1) CPU_CLR(static_cast<std::size_t>(cpu), &narrowed_);
  if (!CPU_EQUAL(&found, &narrowed_)) sched_setaffinity(0, sizeof narrowed_, &narrowed_);
}

}  // namespace tokenfeed
