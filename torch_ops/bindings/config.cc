// Configs from files and from Python mappings.
#include <fmt/format.h>
#include <pybind11/stl/filesystem.h>

#include <string>

#include "torch_ops/bindings/bindings.h"

namespace dlinspect::bindings {
namespace {

using config::Node;

class Converter {
 public:
  Node convert(const py::handle& value, const std::string& path, size_t depth) {
    Node node;
    node.where = path.empty() ? "config" : "config: " + path;
    const bool is_text = py::isinstance<py::str>(value);
    if (is_text || py::isinstance(value, number_) || py::isinstance(value, pattern_)) {
      node.kind = Node::Kind::kScalar;
      node.text =
          py::isinstance(value, pattern_) ? pattern_text(value, node) : std::string(py::str(value));
      node.quoted = is_text;
    } else if (py::isinstance(value, mapping_)) {
      node.kind = Node::Kind::kMap;
    } else if (py::isinstance(value, collection_) && !py::isinstance<py::bytes>(value)) {
      node.kind = Node::Kind::kList;
    } else if (!value.is_none()) {
      node.fail(fmt::format("found a {}; use text, numbers, booleans, lists and dicts",
                            Py_TYPE(value.ptr())->tp_name));
    }
    budget_.spend(node, depth);

    if (node.kind == Node::Kind::kList) {
      for (const py::handle item : in_fixed_order(value)) {
        node.children.push_back(convert(item, path, depth + 1));
      }
    } else if (node.kind == Node::Kind::kMap) {
      for (const py::handle key : value) {
        const std::string name = py::str(key);
        node.children.push_back(convert(value[key], config::child_path(path, name), depth + 1));
        node.children.back().key = name;
      }
    }
    return node;
  }

 private:
  static std::string pattern_text(const py::handle& pattern, const Node& node) {
    const py::object text = pattern.attr("pattern");
    if (!py::module_::import("re").attr("compile")(text).attr("flags").equal(
            pattern.attr("flags"))) {
      node.fail("this pattern was compiled with flags; write them into it, as in (?i)");
    }
    return py::str(text);
  }

  // A set's order differs between processes, and ranks must agree.
  static py::object in_fixed_order(const py::handle& items) {
    if (!py::isinstance<py::anyset>(items)) return py::reinterpret_borrow<py::object>(items);
    const py::module_ builtins = py::module_::import("builtins");
    return builtins.attr("sorted")(items, py::arg("key") = builtins.attr("str"));
  }

  py::object number_ = py::module_::import("numbers").attr("Real");
  py::object pattern_ = py::module_::import("re").attr("Pattern");
  py::object mapping_ = py::module_::import("collections.abc").attr("Mapping");
  py::object collection_ = py::module_::import("collections.abc").attr("Collection");
  config::TreeBudget budget_;
};

}  // namespace

void bind_config(py::module_& module) {
  py::class_<config::Config>(module, "Config")
      .def_static("default", &config::default_config)
      .def_static("load", &config::load_config)
      .def_static("from_mapping", [](const py::object& mapping) {
        return config::parse_config(Converter().convert(mapping, "", 0));
      });
}

}  // namespace dlinspect::bindings
