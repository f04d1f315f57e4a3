// Attention on a named device, as in `composed/accelerator_ops.py`.
#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "operands.h"

namespace eagerbackend {

// Those calls are Python's to take.
inline bool has_dropout(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size())[4].toDouble() != 0;
}

inline void attend(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Values given = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor &query = given[0].toTensor(), &key = given[1].toTensor();
  const at::Tensor& value = given[2].toTensor();
  auto mask = given[3].toOptional<at::Tensor>();
  const double dropout = given[4].toDouble();
  const bool is_causal = given[5].toBool(), is_boolean = mask && mask->dtype() == c10::kBool;
  const auto scale = given[6].toOptional<double>();
  const auto choice = [&] {
    const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    return at::SDPBackend(at::_ops::_fused_sdp_choice::redispatch(
        cpu, query, key, value, mask, dropout, is_causal, scale, given[7].toBool()));
  };
  bool is_usual = !mask || is_boolean || mask->dtype() == query.dtype();
  bool is_valid = is_usual || mask->dtype() == c10::kFloat;
  for (const at::Tensor* part : {&query, &key, &value}) {
    is_valid = is_valid && part->dtype() == query.dtype() && part->dim() > 1 && !part->is_nested();
    is_usual = is_usual && part->dim() == 4 && part->sym_numel() != 0;
  }
  if (!is_valid)
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  const bool is_fused = is_usual && choice() == at::SDPBackend::flash_attention;
  if (is_boolean) {
    const auto options = at::TensorOptions(query.dtype()).device(mask->device());
    mask = at::where(*mask, 0.0, at::scalar_tensor(-INFINITY, options));
  }
  const at::Tensor result = std::get<0>(
      is_fused ? at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                 is_causal, mask, scale)
               : at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal,
                                                        {}, scale, given[7].toBool()));
  torch::jit::drop(*stack, given.size());
  stack->push_back(result);
}

}  // namespace eagerbackend
