// The limit: a loader's reads and writes in a bare loop on one thread, into one reused batch.

#include <cstdint>
#include <cstring>

extern "C" {

void windows(const std::uint16_t* __restrict tokens, const std::int64_t* starts, std::int64_t rows,
             std::int64_t batch_size, std::int64_t seq_len, std::int64_t* __restrict ids,
             std::int64_t* __restrict targets) {
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::uint16_t* const from = tokens + starts[row];
    const std::int64_t first = row % batch_size * seq_len;
    for (std::int64_t i = 0; i < seq_len; ++i) ids[first + i] = from[i];
    for (std::int64_t i = 0; i < seq_len; ++i) targets[first + i] = from[i + 1];
    asm volatile("" ::: "memory");
  }
}

/// Finds every EOS and widens every token. Returns how many documents ended.
std::int64_t proteins(const std::uint8_t* __restrict tokens, std::int64_t count,
                      std::int64_t seq_len, std::int32_t* __restrict ids) {
  std::int64_t documents = 0;
  for (const std::uint8_t* row = tokens; row + seq_len <= tokens + count; row += seq_len) {
    const std::uint8_t* const end = row + seq_len;
    for (const void* at = row; (at = std::memchr(at, 2, end - static_cast<const std::uint8_t*>(at)));) {
      at = static_cast<const std::uint8_t*>(at) + 1;
      ++documents;
    }
    for (std::int64_t i = 0; i < seq_len; ++i) ids[i] = row[i];
    asm volatile("" ::: "memory");
  }
  return documents;
}
}
