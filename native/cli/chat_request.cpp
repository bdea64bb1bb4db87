#include "cli/chat_request.h"

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace kvseq::cli {
namespace {

constexpr size_t kMaxSaltBytes = 4096; // as in the patched server

bool looks_like_request(const std::string &text, const std::string &origin) {
    const size_t start = text.find_first_not_of(" \t\r\n");
    const bool starts_like_json = start != std::string::npos && (text[start] == '{' || text[start] == '[');
    return (starts_like_json || Path(origin).extension() == ".json") && text.find("\"role\"") != std::string::npos;
}

bool starts_with_message(const Json &messages) {
    return messages.is_array() && !messages.empty() && messages.front().contains("role");
}

template <class... Parts> [[noreturn]] void refuse_request(const std::string &origin, const Parts &...cause) {
    fail(KVSEQ_ERR_FORMAT, "cannot take ", origin, " as a chat request: ", cause..., " (-bf takes a file as text)");
}

// What names media in a prompt depends on the server's projector, which this command does not load.
void require_only_text(const Json &messages, const std::string &origin) {
    for (size_t index = 0; index < messages.size(); ++index) {
        for (const Json &part : field_or(messages[index], "content", Json::array())) {
            const std::string type = field_or(part, "type", "");
            if (type != "text" && type != "tool_reference") {
                refuse_request(origin, "message ", index, " has a part of type '", type,
                               "', and only a server can take images, audio and other parts that are not text");
            }
        }
    }
}

void require_valid_salt(const Json &salt, const std::string &origin) {
    if (salt.is_null()) {
        return;
    }
    if (!salt.is_string()) {
        refuse_request(origin, "cache_salt must be a string");
    }
    const auto &text = salt.get_ref<const std::string &>();
    if (text.size() > kMaxSaltBytes || text.find('\0') != std::string::npos) {
        refuse_request(origin, "cache_salt may have up to ", kMaxSaltBytes, " bytes, and no zero byte");
    }
}

} // namespace

bool is_nested_too_deeply(const std::string &json) {
    constexpr int kMaxDepth = 64;
    int depth = 0;
    bool is_in_string = false;
    for (size_t at = 0; at < json.size() && depth <= kMaxDepth; ++at) {
        const char letter = json[at];
        if (letter == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string) {
            at += letter == '\\' ? 1 : 0;
        } else if (letter == '{' || letter == '[') {
            ++depth;
        } else if (letter == '}' || letter == ']') {
            --depth;
        }
    }
    return depth > kMaxDepth;
}

std::optional<Json> parse_chat_request(const std::string &text, const std::string &origin) {
    if (!looks_like_request(text, origin)) {
        return std::nullopt;
    }
    if (is_nested_too_deeply(text)) {
        note(origin, " is taken as text, since it is nested too deeply for a chat request");
        return std::nullopt;
    }
    Json request;
    try {
        request = Json::parse(text);
    } catch (const Json::exception &error) {
        constexpr size_t kShownBytes = 200; // The parser quotes all that it read of the last value.
        note(origin,
             " is taken as text, since it is not valid JSON: ", std::string(error.what()).substr(0, kShownBytes));
        return std::nullopt;
    }
    if (request.is_array()) {
        request = Json{{"messages", std::move(request)}};
    }
    if (!request.contains("messages") || !starts_with_message(request["messages"])) {
        return std::nullopt;
    }

    require_only_text(request["messages"], origin);
    if (request.contains("system")) {
        refuse_request(origin, "it has Anthropic's field \"system\", and only OpenAI's format is read");
    }
    require_valid_salt(request.value("cache_salt", Json()), origin);
    return request;
}

Json field_or(const Json &object, const char *key, const Json &fallback) {
    const auto field = object.find(key);
    return field != object.end() && field->type() == fallback.type() ? *field : fallback;
}

} // namespace kvseq::cli
