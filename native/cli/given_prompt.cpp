#include "cli/given_prompt.h"

#include "base/text.h"
#include "base/utf8.h"
#include "cli/chat_request.h"
#include "cli/chat_template.h"
#include "cli/request_parts.h"

namespace kvseq::cli {
namespace {

constexpr size_t kMaxRequestMebibytes = 8; // about two million tokens
constexpr size_t kMaxMessages = 4096;      // Some templates take time in proportion to the square of their number.

void use_salt_as_namespace(const Json &request, Arguments &arguments) {
    const std::string salt = field_or(request, "cache_salt", "");
    if (salt.empty()) {
        return;
    }
    if (arguments.value("namespace", salt) != salt) {
        throw UsageError("--namespace differs from the request's cache_salt");
    }
    arguments.set_option("namespace", salt);
}

} // namespace

GivenPrompt::GivenPrompt(Arguments &arguments) : text_(arguments.prompt()) {
    if (arguments.has("file")) {
        request_ = parse_chat_request(text_, origin_of(arguments.value("file")));
    } else if (arguments.has("system-prompt") || arguments.has("system-prompt-file")) {
        if (const size_t n_valid = valid_utf8_prefix(text_); n_valid < text_.size()) {
            fail(KVSEQ_ERR_FORMAT, "the system prompt is not valid UTF-8 at byte ", n_valid);
        }
        request_ = Json{{"messages", Json::array({make_message("system", text_)})}};
    }
    if (request_) {
        if (text_.size() > kMaxRequestMebibytes << 20 || request_->at("messages").size() > kMaxMessages) {
            fail(KVSEQ_ERR_ARGUMENT, "a chat request may have up to ", kMaxRequestMebibytes, " MiB, and ", kMaxMessages,
                 " messages");
        }
        use_salt_as_namespace(*request_, arguments);
        renderer_.emplace(arguments);
        text_ = renderer_->render(*request_);
    }
}

Json GivenPrompt::part_before_end(size_t n_tokens) const {
    return find_request_part(*renderer_, *request_, text_, n_tokens);
}

} // namespace kvseq::cli
