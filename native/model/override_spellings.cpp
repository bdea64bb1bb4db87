#include "model/override_spellings.h"

#include <map>

namespace kvseq {
namespace {

using OverrideValue = decltype(MetadataOverride::value);

std::map<std::string, OverrideValue> first_for_each_key(const std::vector<MetadataOverride> &overrides) {
    std::map<std::string, OverrideValue> values;
    for (const MetadataOverride &item : overrides) {
        values.try_emplace(item.key, item.value);
    }
    return values;
}

Json as_json(const OverrideValue &value) {
    return std::visit([](const auto &alternative) { return Json(alternative); }, value);
}

std::string python_repr(const OverrideValue &value) {
    if (const auto *flag = std::get_if<bool>(&value)) {
        return *flag ? "True" : "False";
    }
    if (const auto *text = std::get_if<std::string>(&value)) {
        return "'" + *text + "'";
    }
    return dump(as_json(value));
}

std::string server_text(const OverrideValue &value) {
    if (const auto *real = std::get_if<double>(&value)) {
        return join(load<int64_t>(real)); // it printed a float's bits as an integer
    }
    return std::visit([](const auto &alternative) { return join(alternative); }, value);
}

} // namespace

Json canonical_overrides(const std::vector<MetadataOverride> &overrides) {
    Json canonical = Json::object();
    for (const auto &[key, value] : first_for_each_key(overrides)) {
        if (const auto *real = std::get_if<double>(&value)) {
            canonical[key] = static_cast<float>(*real);
        } else {
            canonical[key] = as_json(value);
        }
    }
    return canonical;
}

std::vector<std::string> overrides_as_python_spelled(const std::vector<MetadataOverride> &overrides) {
    std::vector<std::string> texts;
    for (const auto &[key, value] : first_for_each_key(overrides)) {
        texts.push_back("('" + key + "', " + python_repr(value) + ")");
    }
    return texts;
}

std::vector<std::string> overrides_as_server_spelled(const std::vector<MetadataOverride> &overrides) {
    std::vector<std::string> texts;
    for (const MetadataOverride &item : overrides) {
        texts.push_back(join(item.key, "=", item.value.index(), ":", server_text(item.value)));
    }
    return texts;
}

} // namespace kvseq
