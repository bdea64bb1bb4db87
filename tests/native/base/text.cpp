// A prompt reads the same however it was saved, and any other encoding is refused with its line.
#include "base/text.h"

#include "base/utf8.h"
#include "fixtures/native/check.h"

#include <string>

namespace kvseq::test {
namespace {

enum class ByteOrder : uint8_t { little_endian, big_endian };

// Returns a file that holds a byte order mark and then `text`.
std::string utf16_file(const std::u16string &text, ByteOrder order) {
    std::string file;
    for (const char16_t unit : u"\ufeff" + text) {
        const auto low = static_cast<char>(unit % 256);
        const auto high = static_cast<char>(unit / 256);
        file += order == ByteOrder::little_endian ? std::string{low, high} : std::string{high, low};
    }
    return file;
}

std::string cleaned(const std::string &file) { return clean_text(file, "the file"); }

// Returns whether clean_text() refuses the file, and gives `problem` as the reason.
bool is_refused_for(const std::string &file, const char *problem) {
    try {
        cleaned(file);
        return false;
    } catch (const Error &error) {
        return error.status() == KVSEQ_ERR_FORMAT &&
               error.what() == join("the file has ", problem, "; save it as UTF-8 text");
    }
}

TEST(text_reads_the_same_in_every_encoding_that_is_accepted) {
    // The characters take one, two, three and four bytes of UTF-8. The last takes a surrogate pair in UTF-16.
    const std::string expected = "Zoë\n雨 🌧\n";
    CHECK(cleaned(expected) == expected);
    CHECK(cleaned("\ufeffZoë\r\n雨 🌧\r\n") == expected);
    CHECK(cleaned("").empty());
    CHECK(cleaned("a\rb\r\r\nc\r") == "a\rb\r\nc\r");

    for (const ByteOrder order : {ByteOrder::little_endian, ByteOrder::big_endian}) {
        CHECK(cleaned(utf16_file(u"Zoë\r\n雨 🌧\r\n", order)) == expected);
        CHECK(cleaned(utf16_file(u"", order)).empty());
        // Such text grows the most when it is converted.
        CHECK(cleaned(utf16_file(u"雨雨雨", order)) == "雨雨雨");
        // Only the first byte order mark is dropped.
        CHECK(cleaned(utf16_file(u"\ufeffa", order)) == "\ufeffa");
    }
}

TEST(malformed_text_is_refused_with_its_line) {
    CHECK(is_refused_for("ok\ncaf\xe9", "invalid UTF-8 on line 2"));
    CHECK(is_refused_for(std::string("ok\n\n\0\xe9", 6), "a zero byte on line 3"));

    constexpr char16_t kHighSurrogate = 0xd83c;
    constexpr char16_t kLowSurrogate = 0xdf27;
    const std::u16string first_line = u"ok\n";
    for (const ByteOrder order : {ByteOrder::little_endian, ByteOrder::big_endian}) {
        CHECK(is_refused_for(utf16_file(first_line + kHighSurrogate + u"a\n", order), "invalid UTF-8 on line 2"));
        CHECK(is_refused_for(utf16_file(first_line + kLowSurrogate + u"a\n", order), "invalid UTF-8 on line 2"));
        CHECK(is_refused_for(utf16_file(first_line + kHighSurrogate, order), "invalid UTF-8 on line 2"));
        CHECK(is_refused_for(utf16_file(first_line, order) + "a", "invalid UTF-8 on line 2"));
        CHECK(is_refused_for(utf16_file(first_line + u'\0' + kLowSurrogate, order), "a zero byte on line 2"));
    }
}

TEST(printable_text_has_no_controls_or_invalid_bytes) {
    CHECK(printable("Zoë 雨 🌧") == "Zoë 雨 🌧");
    CHECK(printable("a\r\n\tb") == "a\\r\\n\\tb");
    CHECK(printable("\x1b[2J\u009b\u2028") == "\\u001b[2J\\u009b\\u2028");
    CHECK(printable("\xc0\xaf") == "\\xc0\\xaf");                   // an overlong form of '/'
    CHECK(printable("\xed\xa0\x80") == "\\xed\\xa0\\x80");          // a surrogate
    CHECK(printable("\xf4\x90\x80\x80") == "\\xf4\\x90\\x80\\x80"); // past the last code point
    CHECK(printable("\xe9\x9b") == "\\xe9\\x9b");                   // a character that is cut short
}

} // namespace
} // namespace kvseq::test
