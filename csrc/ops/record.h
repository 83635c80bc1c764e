// The fields of an op's record in tokenmill.models.ops, by name.
//
// A nested record's fields have dotted names, as in "out.width". None is an absent field, an enum
// is its member's name, and a matrix is the number under which it was packed.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace tokenmill {

struct Record {
  using Value = std::variant<double, std::string, std::vector<float>>;

  std::string type;
  std::map<std::string, Value> fields;

  bool has(const std::string& name) const { return fields.contains(name); }
  bool flag(const std::string& name) const { return get<double>(name) != 0; }
  float number(const std::string& name) const { return float(get<double>(name)); }
  int integer(const std::string& name) const;
  const std::string& text(const std::string& name) const { return get<std::string>(name); }
  const std::vector<float>& vector(const std::string& name) const {
    return get<std::vector<float>>(name);
  }

 private:
  template <class T>
  const T& get(const std::string& name) const {
    const auto found = fields.find(name);
    if (found == fields.end() || !std::holds_alternative<T>(found->second)) refuse(name);
    return std::get<T>(found->second);
  }
  [[noreturn]] void refuse(const std::string& name) const;
};

}  // namespace tokenmill
