// Tensors as text, which stands in for a real server's transport.

#pragma once

#include <ATen/ops/tensor.h>

#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

using Tensors = std::vector<at::Tensor>;

template <typename Number>
std::vector<Number> read_numbers(std::istream& in, int64_t count) {
  std::vector<Number> numbers(count);
  for (Number& number : numbers) {
    if (!(in >> number)) throw std::runtime_error("a number is missing");
  }
  return numbers;
}

// Its dtype, number of dimensions, sizes, and values.
inline at::Tensor read_tensor(std::istream& in) {
  std::string dtype;
  in >> dtype;
  auto sizes = read_numbers<int64_t>(in, read_numbers<int64_t>(in, 1)[0]);
  int64_t count = c10::multiply_integers(sizes);
  if (dtype == "float32") return at::tensor(read_numbers<float>(in, count)).view(sizes);
  if (dtype == "int32") return at::tensor(read_numbers<int32_t>(in, count)).view(sizes);
  if (dtype == "int64") return at::tensor(read_numbers<int64_t>(in, count)).view(sizes);
  throw std::runtime_error("a request has the unknown dtype " + dtype);
}

inline void print(const std::string& label, const at::Tensor& tensor) {
  at::Tensor values = tensor.to(at::kCPU, at::kDouble).contiguous();
  std::cout << label << ":";
  for (int64_t i = 0; i < values.numel(); ++i) std::cout << " " << values.data_ptr<double>()[i];
  std::cout << std::endl;
}
