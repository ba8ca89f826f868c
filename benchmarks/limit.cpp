// The limit: a loader's reads and writes in a bare loop on one thread, into one reused batch.

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

/// Two int64 fields of `rows` rows each.
struct Batch {
  std::int64_t rows;
  std::int64_t seq_len;
  std::int64_t* ids;
  std::int64_t* targets;

  void write(std::int64_t row, const std::uint16_t* __restrict from) const {
    const std::int64_t count = seq_len;
    std::int64_t* __restrict const own_ids = ids + row % rows * count;
    std::int64_t* __restrict const own_targets = targets + row % rows * count;
    for (std::int64_t i = 0; i < count; ++i) own_ids[i] = from[i];
    for (std::int64_t i = 0; i < count; ++i) own_targets[i] = from[i + 1];
    asm volatile("" ::: "memory");
  }
};

}  // namespace

extern "C" {

/// `starts` has the address of each row's tokens.
void mapped_rows(const std::uint16_t* const* starts, std::int64_t rows, const Batch* batch) {
  for (std::int64_t row = 0; row < rows; ++row) batch->write(row, starts[row]);
}

/// `reads` has a descriptor and a byte offset for each read, which fetches `each` rows.
void read_rows(const std::int64_t (*reads)[2], std::int64_t count, std::int64_t each,
               const Batch* batch) {
  std::vector<std::uint16_t> tokens(each * batch->seq_len + 1);
  for (std::int64_t i = 0; i < count; ++i) {
    if (pread(reads[i][0], tokens.data(), 2 * tokens.size(), reads[i][1]) <= 0) std::abort();
    for (std::int64_t row = 0; row < each; ++row) {
      batch->write(i * each + row, tokens.data() + row * batch->seq_len);
    }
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
