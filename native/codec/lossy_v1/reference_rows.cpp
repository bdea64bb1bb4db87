#include "codec/lossy_v1/reference_rows.h"

#include "base/digest.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace kvseq::codec {
namespace {

constexpr size_t kAgreeing = 4; // tokens, its own included, that end at a twin
constexpr size_t kAnchor = 16;  // tokens that suggest a shift
constexpr size_t kFarthest = 4096, kMostShifts = 64, kLeastTwins = 32;

bool has_twin(const Tokens &tokens, size_t position, const Tokens &base, int32_t shift) {
    const size_t twin = position + shift; // wraps around if negative
    return twin < base.size() && position < tokens.size() && std::min(position, twin) + 1 >= kAgreeing &&
           std::equal(&tokens[position + 1 - kAgreeing], &tokens[position] + 1, &base[twin + 1 - kAgreeing]);
}

uint64_t anchor_at(const Tokens &tokens, size_t position) {
    return checksum({&tokens[position], kAnchor * sizeof(int32_t)});
}

} // namespace

Alignment align(const Tokens &tokens, size_t begin, size_t end, const Tokens &base) {
    std::unordered_multimap<uint64_t, size_t> anchors;
    for (size_t at = begin - std::min(begin, kFarthest); at + kAnchor <= std::min(base.size(), end + kFarthest);
         at += kAnchor) {
        anchors.emplace(anchor_at(base, at), at);
    }
    Alignment found;
    found.base_begin = UINT32_MAX;
    for (size_t first = begin, last = 0, n_missed = 0; first < end; first = last) {
        last = std::min(end, round_up(first + 1, kChunkTokens));
        std::set<int32_t> shifts{found.shifts.empty() ? 0 : found.shifts.back().value_or(0)};
        for (size_t at = first; n_missed < 2 && at < last && at + kAnchor <= tokens.size(); ++at) {
            for (auto [hit, stop] = anchors.equal_range(anchor_at(tokens, at));
                 hit != stop && shifts.size() < kMostShifts; ++hit) {
                shifts.insert(static_cast<int32_t>(hit->second - at));
            }
        }
        size_t most = std::max(kLeastTwins, (last - first) / 4) - 1;
        std::optional<int32_t> &best = found.shifts.emplace_back();
        for (const int32_t shift : n_missed < 2 ? shifts : std::set<int32_t>()) {
            size_t count = 0;
            for (size_t at = first; at < last; ++at) {
                count += has_twin(tokens, at, base, shift);
            }
            best = count > most ? shift : best;
            most = std::max(most, count);
        }
        n_missed = best ? 0 : n_missed + 1;
        for (size_t at = first; best && at < last; ++at) {
            if (has_twin(tokens, at, base, *best)) {
                ++found.n_twins;
                found.base_begin = std::min<uint32_t>(found.base_begin, segment_of(at + *best));
                found.base_end = std::max<uint32_t>(found.base_end, at + *best + 1);
            }
        }
    }
    return found;
}

void Twins::add(const ChunkRange &span, const Tokens &tokens, const DeltaReference *base, int32_t shift) {
    if (base && std::none_of(sources_.begin(), sources_.end(), [&](const Source &s) { return s.base == base; })) {
        for (Chain &chain : Chain(base->chunks).runs()) {
            const auto is_delta = [](const Payload &payload) { return payload.base_end != 0; };
            require_sound(std::none_of(chain.payloads.begin(), chain.payloads.end(), is_delta), "a delta of a delta");
            if (chain.payloads[0].continues(run_)) {
                sources_.push_back({base, std::move(chain), nullptr});
            }
        }
    }
    for (size_t position = span.begin; position < span.begin + span.used; ++position) {
        rows_.emplace_back();
        for (Source &source : sources_) {
            const ChunkView &first = source.chain.chunks.front(), &last = source.chain.chunks.back();
            const size_t twin = position + shift;
            if (source.base == base && twin >= first.begin && twin < last.begin + last.used &&
                has_twin(tokens, position, base->tokens, shift)) {
                if (!source.run) {
                    source.run = std::make_unique<Run>(geometry_, 0, kv_, base->tokens, source.chain.spans(),
                                                       source.chain.chunks.size(), pool_);
                }
                rows_.back() = {source.run.get(), twin - first.begin};
            }
        }
    }
}

std::vector<const uint16_t *> Twins::decode(size_t stage, const StageModel *model) {
    for (const Source &source : sources_) {
        if (source.run) {
            source.run->decode(stage, model, source.chain.sections_at(stage, geometry_.n_stages()));
        }
    }
    std::vector<const uint16_t *> twins(sources_.empty() ? 0 : rows_.size());
    for (size_t row = 0; row < twins.size(); ++row) {
        twins[row] = rows_[row].first ? rows_[row].first->history()[rows_[row].second] : nullptr;
    }
    return twins;
}

} // namespace kvseq::codec
