#include "compat/esm_plain.h"

namespace tokenfeed {
namespace {

/// The default mode: rows run on across shards, and from the corpus's last token to its first.
class CyclingRows final : public RowSequence {
 public:
  CyclingRows(Corpus corpus, u64 row_tokens)
      : corpus_(std::move(corpus)), row_tokens_(row_tokens) {}

  std::vector<Corpus> corpora() const override { return {corpus_}; }
  u64 available(u64 wanted) override { return wanted; }
  void skip(u64 count) override { at_ = (at_ + count * row_tokens_) % corpus_.size(); }

  void take(u64 count, Rows& out) override {
    for (; count > 0; --count) {
      out.add_row({.source = 0});
      for (u64 missing = row_tokens_; missing > 0;) {
        const u64 length = std::min(missing, corpus_.size() - at_);
        out.add_piece({at_, static_cast<u32>(length)});
        at_ = (at_ + length) % corpus_.size();
        missing -= length;
      }
    }
  }

 private:
  Corpus corpus_;
  u64 row_tokens_;
  u64 at_ = 0;
};

/// Exact mode: the end of each shard is skipped, and a shard shorter than a global batch gives
/// short and empty rows.
class ExactRows final : public RowSequence {
 public:
  ExactRows(Corpus corpus, const EsmShape& shape) : corpus_(std::move(corpus)), shape_(shape) {}

  std::vector<Corpus> corpora() const override { return {corpus_}; }
  u64 available(u64 wanted) override { return wanted; }

  void skip(u64 count) override {
    for (row_ += count; row_ >= shape_.rows_served_of(shard_tokens());) {
      row_ -= shape_.rows_served_of(shard_tokens());
      shard_start_ += shard_tokens();
      if (++shard_ == corpus_.shards().size()) shard_ = shard_start_ = 0;
    }
  }

  void take(u64 count, Rows& out) override {
    for (; count > 0; --count, skip(1)) {
      out.add_row({.source = 0, .ragged = true});
      if (const u64 first = row_ * shape_.row_tokens; first < shard_tokens()) {
        const u64 length = std::min(shape_.row_tokens, shard_tokens() - first);
        out.add_piece({shard_start_ + first, static_cast<u32>(length)});
      }
    }
  }

 private:
  u64 shard_tokens() const { return corpus_.shards()[shard_].layout.num_tokens; }

  Corpus corpus_;
  EsmShape shape_;
  u64 shard_ = 0;
  u64 shard_start_ = 0;
  u64 row_ = 0;
};

}  // namespace

std::shared_ptr<RowSource> esm_plain_rows(const Corpus& corpus, const EsmShape& shape) {
  if (shape.exact) return std::make_shared<ExactRows>(corpus, shape);
  return std::make_shared<CyclingRows>(corpus, shape.row_tokens);
}

}  // namespace tokenfeed
