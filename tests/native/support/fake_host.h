// A host that uses a Session as kvseq.h says to, on a FakeEngine. A second one on the same folder is a restart.
#pragma once

#include "fixtures/native/temporary_folder.h"
#include "session/session.h"
#include "support/fake_engine.h"

namespace kvseq::test {

struct EngineKind {
    Family family = Family::plain;
    Access access = Access::whole_sequences;
};

// Each that llama.cpp has. It has no ranged access to a model without attention.
constexpr EngineKind kEngineKinds[] = {{Family::plain, Access::whole_sequences},
                                       {Family::plain, Access::ranges},
                                       {Family::hybrid, Access::whole_sequences},
                                       {Family::hybrid, Access::ranges},
                                       {Family::recurrent, Access::whole_sequences}};

// Lossless settings for a store in `folder`, and for a model file that does no more than start with GGUF.
Settings settings_in(const TemporaryFolder &folder);

// Lower-case letters, which end no message.
Tokens random_tokens(size_t count, unsigned seed);
Tokens concatenate(Tokens first, const Tokens &second);

// The files of the store's records of one kind, from the start of the prompts to their end.
std::vector<Path> record_files(const Settings &settings, store::Kind kind);

class FakeHost {
  public:
    // The host is idle as soon as it says so.
    explicit FakeHost(const Settings &settings, EngineKind kind = {}, uint64_t build = 0, Calibrator calibrator = {});

    void attach_draft_model();
    // Reads a prompt into a sequence, keeping what that has of it, and returns how many tokens it evaluated.
    // `seconds` is as in kvseq_advance().
    size_t read(const Tokens &prompt, SeqId sequence = 0, double seconds = -1);
    // The same, and then saves it.
    size_t read_and_save(const Tokens &prompt, SeqId sequence = 0);

    const Settings settings;
    const std::shared_ptr<FakeEngine> engine;
    std::shared_ptr<FakeEngine> draft_engine;
    Session session;
    std::optional<RequestOptions> request_options;

  private:
    std::map<SeqId, Tokens> held_;
};

// Collects the warnings of all threads while it lives.
class Warnings {
  public:
    Warnings();
    ~Warnings();
    Warnings(const Warnings &) = delete;
    Warnings &operator=(const Warnings &) = delete;

    bool empty() const { return !mention(""); }
    bool mention(const std::string &words) const;

  private:
    mutable std::mutex mutex_;
    std::vector<std::string> messages_;
};

} // namespace kvseq::test
