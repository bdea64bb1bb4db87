#include "base/text.h"

#include "base/log.h"

#include <algorithm>
#include <iostream>
#include <iterator>

namespace kvseq {
namespace {

void append_utf8(std::string &out, uint32_t code) {
    const int n_trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    out += static_cast<char>((n_trailing ? 0xff80 >> n_trailing : 0) | code >> 6 * n_trailing);
    for (int i = n_trailing; i-- > 0;) {
        out += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
    }
}

// A lone surrogate or an odd byte comes out as invalid UTF-8, which the caller reports.
std::string from_utf16(View bytes, bool big_endian) {
    const auto unit = [&](size_t at) -> uint32_t {
        return bytes.data[at + !big_endian] << 8 | bytes.data[at + big_endian];
    };
    std::string out;
    for (size_t at = 2; at + 1 < bytes.size; at += 2) {
        uint32_t code = unit(at);
        if (code >> 10 == 0x36 && at + 3 < bytes.size && unit(at + 2) >> 10 == 0x37) {
            at += 2;
            code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
        }
        append_utf8(out, code);
    }
    return bytes.size % 2 ? out + '\xff' : out;
}

} // namespace

std::string clean_text(View bytes, const std::string &origin) {
    std::string text = bytes.text();
    if (text.rfind("\xff\xfe", 0) == 0 || text.rfind("\xfe\xff", 0) == 0) {
        text = from_utf16(bytes, text[0] == '\xfe');
    } else if (text.rfind("\xef\xbb\xbf", 0) == 0) {
        text.erase(0, 3);
    }
    if (const size_t bad = std::min(valid_utf8_prefix(text), text.find('\0')); bad < text.size()) {
        fail(KVSEQ_ERR_FORMAT, origin, text[bad] ? " has invalid UTF-8" : " has a zero byte", " on line ",
             1 + std::count(text.data(), text.data() + bad, '\n'), "; save it as UTF-8 text");
    }
    std::string clean;
    for (size_t i = 0; i < text.size(); ++i) {
        if (text[i] != '\r' || text[i + 1] != '\n') {
            clean += text[i];
        }
    }
    return clean;
}

std::string origin_of(const Path &path) { return path == "-" ? "standard input" : path.string(); }

std::string read_bytes(const Path &path, size_t most) {
    if (path != "-") {
        return InputFile(path).read_all(most).view().text();
    }
    std::string bytes;
    for (std::istreambuf_iterator<char> in(std::cin), end; bytes.size() < most && in != end; ++in) {
        bytes += *in;
    }
    return bytes;
}

std::string read_text(const Path &path) { return clean_text(read_bytes(path), origin_of(path)); }

std::string read_prompt_bytes(const Path &path) {
    constexpr size_t kMostMiB = 64, kMostBytes = kMostMiB << 20;
    std::string bytes = read_bytes(path, kMostBytes + 1);
    if (bytes.size() > kMostBytes) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is longer than the context: ", origin_of(path), " is over the limit of ",
             kMostMiB, " MiB");
    }
    return bytes;
}

std::string read_prompt(const Path &path) { return clean_text(read_prompt_bytes(path), origin_of(path)); }

} // namespace kvseq
