// A library for LD_PRELOAD. It makes the files under the folder $ODD_MOUNT behave as on a shared
// file system, so that tests need no FUSE. A test steers it through the `odd_` functions.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <span>
#include <string>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

enum Stall { kData = 1, kMetadata = 2 };

std::atomic<int> stalls = 0;
std::atomic<int> num_stuck = 0;
std::atomic<unsigned> type = 0x65735546;  // FUSE.
std::atomic<ino_t> renumbering = 0;
std::atomic<bool> is_stale[1024];
std::span<char> mappings[1024];
std::atomic<int> num_mappings = 0;

bool is_odd(const std::string& path) { return path.starts_with(getenv("ODD_MOUNT")); }

bool is_odd(int descriptor) {
  char path[4096] = {};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return readlink(link.c_str(), path, sizeof path - 1) > 0 && is_odd(path);
}

/// As on a real mount, a signal does not end the wait.
void wait_out(Stall kind) {
  if (!(stalls & kind)) return;
  ++num_stuck;
  while (stalls & kind) usleep(1000);
  --num_stuck;
}

}  // namespace

extern "C" {

/// `kinds` is a sum of `Stall`s. Touching a mapping stalls by way of SIGSEGV.
void odd_stall(int kinds) {
  std::signal(SIGSEGV, [](int) { wait_out(kData); });
  stalls |= kinds;
  for (const std::span<char> mapping : std::span(mappings, num_mappings)) {
    mprotect(mapping.data(), mapping.size(), kinds & kData ? PROT_NONE : PROT_READ);
  }
  stalls = kinds;
}

int odd_stuck_threads() { return num_stuck; }
void odd_set_type(unsigned magic) { type = magic; }
void odd_renumber() { renumbering += 1000; }

/// The descriptors that are now open fail from here on.
void odd_go_stale() {
  for (auto& each : is_stale) each = true;
}

int open(const char* path, int flags, ...) {
  if (is_odd(path)) wait_out(kMetadata);
  const int descriptor = REAL(open)(path, flags, 0666);
  if (descriptor >= 0) is_stale[descriptor % 1024] = false;
  return descriptor;
}

int close(int descriptor) {
  if (is_odd(descriptor)) wait_out(kMetadata);
  return REAL(close)(descriptor);
}

ssize_t pread(int descriptor, void* out, size_t size, off_t offset) {
  if (is_odd(descriptor)) {
    wait_out(kData);
    if (is_stale[descriptor % 1024]) return errno = ESTALE, -1;
  }
  return REAL(pread)(descriptor, out, size, offset);
}

int stat(const char* path, struct stat* status) noexcept {
  if (is_odd(path)) wait_out(kMetadata);
  const int result = REAL(stat)(path, status);
  if (is_odd(path)) status->st_ino += renumbering;
  return result;
}

int fstat(int descriptor, struct stat* status) noexcept {
  if (is_odd(descriptor)) wait_out(kMetadata);
  const int result = REAL(fstat)(descriptor, status);
  if (is_odd(descriptor)) status->st_ino += renumbering;
  return result;
}

int fstatfs(int descriptor, struct statfs* system) noexcept {
  const int result = REAL(fstatfs)(descriptor, system);
  if (is_odd(descriptor)) system->f_type = type;
  return result;
}

void* mmap(void* at, size_t size, int access, int flags, int descriptor, off_t offset) noexcept {
  void* const data = REAL(mmap)(at, size, access, flags, descriptor, offset);
  if (descriptor >= 0 && is_odd(descriptor))
    mappings[num_mappings++] = {static_cast<char*>(data), size};
  return data;
}

int munmap(void* data, size_t size) noexcept {
  for (std::span<char>& mapping : std::span(mappings, num_mappings)) {
    if (mapping.data() == data) mapping = {};
  }
  return REAL(munmap)(data, size);
}
}
