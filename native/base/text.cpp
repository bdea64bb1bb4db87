#include "base/text.h"

#include "base/error.h"
#include "base/utf8.h"

#include <algorithm>
#include <cstdint>
#include <iconv.h>
#include <iostream>
#include <iterator>
#include <string_view>

namespace kvseq {
namespace {

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
constexpr std::string_view kUtf16LittleEndianMark = "\xff\xfe";
constexpr std::string_view kUtf16BigEndianMark = "\xfe\xff";

// No valid UTF-8 holds this byte.
constexpr char kInvalidByte = '\xff';

constexpr size_t kMaxPromptMiB = 64;
constexpr size_t kMaxPromptBytes = kMaxPromptMiB << 20;

bool is_standard_input(const Path &path) { return path == "-"; }

bool starts_with(std::string_view text, std::string_view prefix) { return text.substr(0, prefix.size()) == prefix; }

// Converts UTF-16 in the byte order that `encoding` names. If the input is malformed, the result ends there with
// kInvalidByte, so that require_plain_utf8() reports the line.
std::string utf16_to_utf8(std::string input, const char *encoding) {
    std::string output(2 * input.size(), '\0'); // Two bytes of UTF-16 become at most three of UTF-8.
    char *next_input = input.data();
    size_t input_left = input.size();
    char *next_output = output.data();
    size_t output_left = output.size();

    iconv_t converter = iconv_open("UTF-8", encoding);
    if (reinterpret_cast<intptr_t>(converter) == -1) {
        fail(KVSEQ_ERR_FORMAT, "this system cannot read ", encoding, "; save the file as UTF-8 text");
    }
    iconv(converter, &next_input, &input_left, &next_output, &output_left);
    iconv_close(converter);

    output.resize(output.size() - output_left);
    if (input_left > 0) {
        output += kInvalidByte;
    }
    return output;
}

// Drops a byte order mark, and converts the text if the mark says that it is UTF-16.
std::string to_utf8(std::string text) {
    if (starts_with(text, kUtf16LittleEndianMark)) {
        return utf16_to_utf8(text.substr(kUtf16LittleEndianMark.size()), "UTF-16LE");
    }
    if (starts_with(text, kUtf16BigEndianMark)) {
        return utf16_to_utf8(text.substr(kUtf16BigEndianMark.size()), "UTF-16BE");
    }
    if (starts_with(text, kUtf8Mark)) {
        text.erase(0, kUtf8Mark.size());
    }
    return text;
}

// A zero byte is valid UTF-8, but it is refused too: it means a binary file, or UTF-16 without a byte order mark.
void require_plain_utf8(const std::string &text, const std::string &origin) {
    const size_t first_bad = std::min(valid_utf8_prefix(text), text.find('\0'));
    if (first_bad == text.size()) {
        return;
    }
    const char *problem = text[first_bad] == '\0' ? "a zero byte" : "invalid UTF-8";
    const auto line = 1 + std::count(text.data(), text.data() + first_bad, '\n');
    fail(KVSEQ_ERR_FORMAT, origin, " has ", problem, " on line ", line, "; save it as UTF-8 text");
}

std::string crlf_to_lf(const std::string &text) {
    std::string out;
    for (size_t i = 0; i < text.size(); ++i) {
        const bool starts_crlf = text[i] == '\r' && i + 1 < text.size() && text[i + 1] == '\n';
        if (!starts_crlf) {
            out += text[i];
        }
    }
    return out;
}

std::string read_standard_input(size_t max_bytes) {
    std::string bytes;
    std::istreambuf_iterator<char> next(std::cin);
    const std::istreambuf_iterator<char> end;
    while (bytes.size() < max_bytes && next != end) {
        bytes += *next;
        ++next;
    }
    return bytes;
}

} // namespace

std::string clean_text(View bytes, const std::string &origin) {
    const std::string text = to_utf8(bytes.text());
    require_plain_utf8(text, origin);
    return crlf_to_lf(text);
}

std::string origin_of(const Path &path) { return is_standard_input(path) ? "standard input" : path.string(); }

std::string read_bytes(const Path &path, size_t max_bytes) {
    if (is_standard_input(path)) {
        return read_standard_input(max_bytes);
    }
    return InputFile(path).read_all(max_bytes).view().text();
}

std::string read_text(const Path &path) { return clean_text(read_bytes(path), origin_of(path)); }

std::string read_prompt_bytes(const Path &path) {
    std::string bytes = read_bytes(path, kMaxPromptBytes + 1);
    if (bytes.size() > kMaxPromptBytes) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is longer than the context: ", origin_of(path), " is over the limit of ",
             kMaxPromptMiB, " MiB");
    }
    return bytes;
}

std::string read_prompt(const Path &path) { return clean_text(read_prompt_bytes(path), origin_of(path)); }

} // namespace kvseq
