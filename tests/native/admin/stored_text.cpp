#include "admin/stored_text.h"
#include "support/fake_host.h"

#include <ggml-cpp.h>

namespace kvseq::test {
namespace {

Detokenizer vocabulary_of(const char *kind, std::vector<const char *> tokens, const std::vector<int32_t> &types) {
    const TemporaryFolder folder;
    const Path path = folder.path / "vocabulary.gguf";
    const gguf_context_ptr file(gguf_init_empty());
    gguf_set_val_str(file.get(), "tokenizer.ggml.model", kind);
    gguf_set_arr_str(file.get(), "tokenizer.ggml.tokens", tokens.data(), tokens.size());
    gguf_set_arr_data(file.get(), "tokenizer.ggml.token_type", GGUF_TYPE_INT32, types.data(), types.size());
    CHECK(gguf_write_to_file(file.get(), path.c_str(), /*only_meta=*/true));
    return Detokenizer(path);
}

} // namespace

TEST(tokens_are_read_as_text_in_each_kind_of_vocabulary) {
    const Detokenizer sentencepiece = vocabulary_of("llama", {"▁a▁é", "<0x0A>", "<▁end>"}, {1, 6, 3});
    CHECK(sentencepiece.text({0, 1, 2}) == " a é\n<▁end>");
    CHECK(sentencepiece.text({0, -7, -8, 1, 3, -7}) == " a é[media]\n[media]");
    CHECK(vocabulary_of("gpt2", {"Ġ", "Ã©Ċ", "<é>"}, {1, 1, 4}).text({0, 1, 2}) == " é\n<é>");
    CHECK(vocabulary_of("gpt2", {"▁é"}, {1}).text({0}) == " é");
    CHECK(vocabulary_of("rwkv", {R"(a\n\xc3\xa9\\)", R"(\x)"}, {1, 1}).text({0, 1}) == std::string("a\né\\") + '\0');
}

TEST(text_that_was_cut_keeps_only_whole_characters) {
    const std::string pear = "🍐";
    for (size_t n_bytes = 1; n_bytes < pear.size(); ++n_bytes) {
        CHECK(whole_characters(pear.substr(n_bytes) + "a" + pear.substr(0, n_bytes)) == "a");
        CHECK(whole_characters(pear.substr(n_bytes)).empty());
    }
    CHECK(whole_characters(pear) == pear && whole_characters("").empty());
}

} // namespace kvseq::test
