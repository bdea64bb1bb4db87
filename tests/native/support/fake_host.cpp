#include "support/fake_host.h"

#include "base/log.h"

namespace kvseq::test {
namespace {

HostContext context_on(const std::shared_ptr<FakeEngine> &engine, const Settings &settings) {
    HostContext context;
    context.engine = engine;
    context.evaluator = engine;
    context.model = settings.model;
    context.cache = settings.cache;
    context.facts = FakeEngine::facts();
    return context;
}

} // namespace

Settings settings_in(const TemporaryFolder &folder) {
    Settings settings;
    settings.store.directory = folder.path / "cache";
    settings.store.max_bytes = 100'000'000;
    settings.cache.level = Level::lossless;
    // A store records a file's digest only once the file is two seconds old. With files that the test had just written,
    // that record would appear at a point that depends on the machine's speed. The tests run from the project's root.
    settings.model.path = "tests/native/support/target-model.txt";
    settings.draft_model = "tests/native/support/draft-model.txt";
    settings.compute.n_threads = 2;
    return settings;
}

Tokens random_tokens(size_t count, unsigned seed) {
    Random random(seed);
    Tokens tokens(count);
    for (int32_t &token : tokens) {
        token = 'a' + static_cast<int32_t>(random() % 26);
    }
    return tokens;
}

Tokens concatenate(Tokens first, const Tokens &second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

std::vector<Path> record_files(const Settings &settings, store::Kind kind) {
    const store::Store store = settings.store.open();
    std::vector<store::Row> rows;
    store.query([&](store::Index &index) { rows = index.all(); });
    std::sort(rows.begin(), rows.end(), [](const store::Row &a, const store::Row &b) { return a.begin < b.begin; });
    std::vector<Path> files;
    for (const store::Row &row : rows) {
        if (row.kind == kind) {
            files.push_back(store.config().record(row.id));
        }
    }
    return files;
}

FakeHost::FakeHost(const Settings &given, EngineKind kind, uint64_t build, Calibrator calibrator)
    : settings(given), engine(std::make_shared<FakeEngine>(kind.family, kind.access, build)),
      session(std::make_shared<CacheResources>(settings.store, settings.cache, settings.compute.n_threads),
              context_on(engine, settings), std::make_shared<FakeTokenizer>(), std::move(calibrator),
              {/*idle_after=*/0.01}) {}

void FakeHost::attach_draft_model() {
    draft_engine = std::make_shared<FakeEngine>(Family::plain, Access::ranges, /*build=*/7);
    session.attach_draft(context_on(draft_engine, settings.for_draft_model()));
}

size_t FakeHost::read(const Tokens &prompt, SeqId sequence, double seconds) {
    const size_t n_evaluated_before = engine->n_evaluated();
    size_t n_held = std::min(common_prefix(held_[sequence], prompt), prompt.size() - 1);
    session.begin(sequence, Prompt{prompt}, n_held, request_options);
    while (n_held < prompt.size()) {
        const kvseq_step step = session.advance(sequence, n_held, seconds);
        if (step.is_restoring) {
            continue;
        }
        engine->evaluate(sequence, prompt, {step.n_ready, step.stop});
        if (draft_engine) {
            draft_engine->evaluate(sequence, prompt, {step.n_ready, step.stop});
        }
        n_held = step.stop;
    }
    held_[sequence] = prompt;
    return engine->n_evaluated() - n_evaluated_before;
}

size_t FakeHost::read_and_save(const Tokens &prompt, SeqId sequence) {
    const size_t n_evaluated = read(prompt, sequence);
    session.save(sequence, Prompt{prompt});
    return n_evaluated;
}

Warnings::Warnings() {
    const auto collect = [](kvseq_log_level level, const char *message, void *user) {
        auto &self = *static_cast<Warnings *>(user);
        const std::scoped_lock lock(self.mutex_);
        if (level == KVSEQ_LOG_WARNING) {
            self.messages_.emplace_back(message);
        }
    };
    set_log_handler(collect, this);
}

Warnings::~Warnings() { set_log_handler(nullptr, nullptr); }

bool Warnings::mention(const std::string &words) const {
    const std::scoped_lock lock(mutex_);
    return std::any_of(messages_.begin(), messages_.end(),
                       [&](const std::string &message) { return message.find(words) != std::string::npos; });
}

} // namespace kvseq::test
