#include "plan/windows/packers.h"

#include <numeric>
#include <stdexcept>

#include "plan/windows/best_fit.h"

namespace tokenfeed {
namespace {

Packed pack_greedy(std::vector<Piece> pieces, u64 seq_len, u64 multiple) {
  std::vector<u64> row_starts;
  u64 room = 0;
  for (u64 i = 0; i < pieces.size(); ++i) {
    const u64 slots = round_up(pieces[i].length, multiple);
    if (slots > room) {
      row_starts.push_back(i);
      room = seq_len;
    }
    room -= slots;
  }
  return {std::move(pieces), std::move(row_starts)};
}

Packed pack_single(std::vector<Piece> pieces) {
  std::vector<u64> row_starts(pieces.size());
  std::iota(row_starts.begin(), row_starts.end(), u64{0});
  return {std::move(pieces), std::move(row_starts)};
}

}  // namespace

Packed pack(Packing packing, std::vector<Piece> pieces, u64 seq_len, u64 multiple) {
  if (packing == Packing::kBestFit) return pack_best_fit(std::move(pieces), seq_len, multiple);
  if (packing == Packing::kGreedy) return pack_greedy(std::move(pieces), seq_len, multiple);
  if (packing == Packing::kSingle) return pack_single(std::move(pieces));
  throw std::logic_error("this packing has no packer");
}

}  // namespace tokenfeed
