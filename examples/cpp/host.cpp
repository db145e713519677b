// Serves a package from rowdelta.aot_compile with libtorch alone. ir/package.md is the contract.
//
// It runs requests on one instance, takes the rows that they looked up, and patches those into a
// second instance whose tables are blank. That one then gives the same answers.
//
//     host model.pt2 < requests.txt
//
// A request is one line for each of its tensors: dtype, number of dimensions, sizes, and values.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "text.h"

// One loaded copy of a package, with tables and marks of its own.
class Instance {
 public:
  explicit Instance(const std::string& path)
      : model_(path, "model"),
        delta_(path, "delta"),
        patch_(path, "patch"),
        metadata_(model_.get_metadata()) {
    if (text("format") != "2" || text("weights") != "1") {
      throw std::runtime_error(path + " must be a package of version 2, with weights");
    }
    // These share memory with the model, and are valid for as long as it is.
    auto constants = model_.get_runner()->extract_constants_map(/*use_inactive=*/false);
    for (int64_t i = 0; i < number("state"); ++i) {
      state_.push_back(constants.at(text("state." + std::to_string(i))));
    }
  }

  Tensors run(const Tensors& request) { return model_.run(request); }

  Tensors take_delta() { return delta_.run(state_); }

  // No request may run meanwhile. It throws for a bad delta, and has then written nothing.
  int64_t patch(const Tensors& delta) {
    Tensors inputs = state_;
    inputs.insert(inputs.end(), delta.begin(), delta.end());
    return patch_.run(inputs).at(0).item<int64_t>();
  }

  void blank_tables() {
    for (at::Tensor& tensor : state_) {
      if (tensor.is_floating_point()) tensor.zero_();
    }
  }

  at::Device device() const { return state_.at(0).device(); }
  std::string text(const std::string& key) const { return metadata_.at("rowdelta." + key); }
  int64_t number(const std::string& key) const { return std::stoll(text(key)); }

 private:
  torch::inductor::AOTIModelPackageLoader model_, delta_, patch_;
  std::unordered_map<std::string, std::string> metadata_;
  Tensors state_;
};

std::vector<Tensors> read_requests(int64_t num_inputs, at::Device device) {
  std::vector<Tensors> requests;
  while (!(std::cin >> std::ws).eof()) {
    Tensors& request = requests.emplace_back();
    for (int64_t i = 0; i < num_inputs; ++i) request.push_back(read_tensor(std::cin).to(device));
  }
  return requests;
}

void serve(const std::string& label, Instance& instance, const std::vector<Tensors>& requests) {
  for (const Tensors& request : requests) print(label, instance.run(request).at(0));
}

// A delta holds, for each group of tables: table numbers, ids, rows, and for some, raw ids.
void print_delta(const Instance& instance, const Tensors& delta) {
  size_t first = 0;
  for (int64_t group = 0; group < instance.number("groups"); ++group) {
    at::Tensor tables = delta[first].cpu(), ids = delta[first + 1].cpu();
    at::Tensor rows = delta[first + 2].cpu();
    for (int64_t i = 0; i < ids.size(0); ++i) {
      std::string table = std::to_string(tables[i].item<int64_t>());
      std::string name = instance.text("tables." + table + ".name");
      print(name + " " + std::to_string(ids[i].item<int64_t>()), rows[i]);
    }
    first += instance.number("groups." + std::to_string(group) + ".tensors");
  }
}

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: host model.pt2 < requests.txt");
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);  // or else dtypes and widths are taken on trust
  std::cout.precision(9);

  Instance first(argv[1]), second(argv[1]);
  second.blank_tables();
  auto requests = read_requests(first.number("inputs"), first.device());

  serve("first", first, requests);
  Tensors delta = first.take_delta();
  print_delta(first, delta);

  serve("blank", second, requests);
  std::cout << "patched rows: " << second.patch(delta) << "\n";
  serve("second", second, requests);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "host: " << error.what() << "\n";
  return 1;
}
