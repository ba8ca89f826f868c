// Prints epoch 1 of a corpus, or the start of a blend of it: a line for each row, with its source
// and each piece's start and end. Arguments: path, packing, shuffle, seq_len, lanes (0 in order
// 1), and the weights.

#include <filesystem>
#include <iostream>

#include "stream/dataset.h"

using namespace tokenfeed;

int main(int count, char** arguments) {
  const auto number = [&](int i) { return std::stoull(arguments[i]); };
  const std::string path = arguments[1];
  ShardSource shard{{path}};
  if (const auto index = std::filesystem::path(path).replace_extension(".idx"); exists(index)) {
    shard.parser = "megatron";
    shard.index = Bytes{index};
  }
  const Corpus corpus({shard}, {.parser = {}, .type = {}, .vocabulary = {.eos_id = 2}});
  std::vector<Source> sources;
  for (int i = 6; i < count; ++i) sources.push_back({std::to_string(i - 6), corpus, number(i)});
  const bool endless = !sources.empty();
  if (!endless) sources.push_back({"data", corpus, kWeightScale});
  const Order order{
      number(4), static_cast<Packing>(number(2)), Overflow::kSplit, number(3) != 0, 7, number(5),
      {}};
  const auto source = std::make_shared<Dataset>(sources, order, endless)
                          ->rows_from({0, std::vector(sources.size(), Cursor{.epoch = !endless})});
  Rows rows;
  for (u64 left = source->available(endless ? 1000 : 1'000'000); left > 0; --left) {
    source->deal(1, {0, 1}, rows, nullptr);
  }
  for (u64 i = 0; i < rows.size(); ++i) {
    std::cout << rows.row(i).source;
    for (const Piece& piece : rows.pieces(i)) std::cout << ' ' << piece.start << ' ' << piece.end();
    std::cout << '\n';
  }
}
