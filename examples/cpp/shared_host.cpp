// Serves a compiled package with libtorch alone, on weights that another process keeps fresh.
//
//     rowdelta follow LOG --shared DIR --allow-native &
//     shared_host DIR < requests.txt
//
// A request is one line with all of its tensors, as text.h reads them. A reply is the position that
// has produced it, and the values of the first output.

#include <ATen/ops/from_blob.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <optional>
#include <sstream>
#include <unordered_map>

#include "shared_directory.h"
#include "text.h"

const std::unordered_map<std::string, at::ScalarType> kDtypes = {
    {"bool", at::kBool},    {"uint8", at::kByte},       {"int8", at::kChar},
    {"int16", at::kShort},  {"int32", at::kInt},        {"int64", at::kLong},
    {"float16", at::kHalf}, {"bfloat16", at::kBFloat16}, {"float32", at::kFloat},
    {"float64", at::kDouble}};

// A generation's package, bound to the mapped weights and marks. It holds no copy of them.
class Model {
 public:
  explicit Model(const std::filesystem::path& generation)
      : generation(generation),
        weights_(generation / "weights"),
        scratch_(generation / "scratch"),
        loader_(generation / "program.pt2", "model") {
    auto tensors = read_layout();
    std::unordered_map<std::string, at::Tensor> constants;
    for (const auto& name : loader_.get_constant_fqns()) constants[name] = tensors.at(name);
    loader_.load_constants(constants, /*use_inactive=*/false, /*check_full_update=*/true,
                           /*user_managed=*/true);
    num_inputs_ = std::stoul(loader_.get_metadata().at("rowdelta.inputs"));
  }

  at::Tensor run(const Tensors& request) {
    if (request.size() != num_inputs_) {  // torch would not check
      throw std::runtime_error("a request must have " + std::to_string(num_inputs_) + " tensors");
    }
    return loader_.run(request).at(0).clone();  // it may be a view, which a commit would change
  }

  const std::filesystem::path generation;

 private:
  std::unordered_map<std::string, at::Tensor> read_layout() const {
    std::unordered_map<std::string, at::Tensor> tensors;
    std::ifstream layout(generation / "layout");
    std::string name, file, dtype;
    int64_t offset, rank;
    while (layout >> std::quoted(name) >> file >> offset >> dtype >> rank) {
      auto sizes = read_numbers<int64_t>(layout, rank);
      auto strides = read_numbers<int64_t>(layout, rank);
      char* data = (file == "weights" ? weights_ : scratch_).at(offset, 0);
      tensors[name] = at::from_blob(data, sizes, strides, kDtypes.at(dtype));
    }
    return tensors;
  }

  File weights_, scratch_;
  torch::inductor::AOTIModelPackageLoader loader_;
  size_t num_inputs_;
};

Tensors read_request(const std::string& line) {
  std::istringstream in(line);
  Tensors request;
  while (!(in >> std::ws).eof()) request.push_back(read_tensor(in));
  return request;
}

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: shared_host DIR < requests.txt");
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);  // or else dtypes and widths are taken on trust
  std::cout.precision(9);

  SharedDirectory directory(argv[1]);
  std::optional<Model> model;
  for (std::string line; std::getline(std::cin, line);) {
    try {
      Tensors request = read_request(line);
      auto [state, output] = directory.read([&](const State& state) {
        if (!model || model->generation != state.generation) model.emplace(state.generation);
        return std::pair(state, model->run(request));
      });
      print(state.run_id + " " + std::to_string(state.seq), output);
    } catch (const std::exception& error) {
      std::string message = error.what();
      std::cout << "error: " << message.substr(0, message.find('\n')) << std::endl;
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "shared_host: " << error.what() << "\n";
  return 1;
}
