// Records a call by a `Binding` of `binding/builder.py`, if it meets no hazard.
#pragma once

#include "bounds.h"
#include "signature.h"

namespace eagerbackend {

class Binding {
 public:
  explicit Binding(py::handle decision) : object_(borrow(decision)) {
    if (!py::isinstance(decision, package.binding_type)) {
      refusal = decision.attr("reason");
      return;
    }
    const py::object source = decision.attr("recipe");
    if (!(recipe = runtime->recipe_of(source.ptr()))) throw py::error_already_set();
    is_heavy = source.attr("is_heavy").cast<bool>();
    is_library_call = source.attr("is_library_call").cast<bool>();
    mutated_ = integers(source.attr("mutated"));
    weights_ = integers(source.attr("weights"));
    is_read_.resize(py::len(source.attr("layouts")));
    for (int64_t operand : integers(source.attr("read"))) is_read_[operand] = true;
    scalars_ = integers(decision.attr("template").attr("scalar_arguments"));
    returned_ = integers(decision.attr("returned"));
    low_ = py::float_(decision.attr("low")), high_ = py::float_(decision.attr("high"));
    takes_infinity_ = decision.attr("takes_infinity").cast<bool>();
    checks_data_ = !decision.attr("data_check").is_none();
    for (py::handle bound : decision.attr("bounds"))
      indices_.push_back(bound.attr("operand").cast<int64_t>());
    harmless_ = decision.attr("harmless");
    for (py::handle operand : source.attr("created")) {
      const py::object layout = source.attr("layouts")[operand];
      results_.push_back({dtype_of(layout.attr("dtype")), py::len(layout.attr("shape"))});
    }
  }

  // Replaces the arguments on the stack by the results, whose sizes and strides are `layouts`.
  // False if Python has to take the call.
  bool record(Operands& operands, Words& inputs, const int64_t* layouts, Values arguments,
              torch::jit::Stack* stack) const {
    c10::SmallVector<Number, 4> scalars;
    if (flag(package.options, NAME("verify"))) return false;
    if ((is_heavy || !mutated_.empty()) && !has_room(*operands.device, layouts)) return false;
    if (checks_data_ && !has_valid_indices(operands, layouts)) return false;
    if (!read_scalars(arguments, scalars)) return false;
    for (int64_t operand : mutated_) operands.all[operand].is_written = true;

    c10::SmallVector<Cell*, 8> cells;
    c10::SmallVector<Ref<Cell>, 4> made;
    for (const Operand& one : operands.all) {
      if (one.is_foreign()) {
        if (!made.emplace_back(snapshot(one, operands.device, is_read_[cells.size()])))
          return false;
      } else if (!is_ready(one)) {
        return false;
      }
      cells.push_back(one.is_foreign() ? made.back().get() : one.cell);
      inputs.push_back(one.is_foreign() ? 0 : one.tensor->storage_offset());
    }
    if (may_overlap(cells, inputs)) return false;

    c10::SmallVector<at::Tensor, 3> results;
    for (const auto& [dtype, rank] : results_) {
      results.push_back(
          pending(operands.device, operands.place, dtype, {layouts, rank}, {layouts + rank, rank}));
      cells.push_back(cell_of(storage_of(results.back())));
      layouts += 2 * rank;
    }
    Segment* full = runtime->append(operands.device, *recipe, {cells, inputs, scalars});
    for (int64_t i : mutated_) detach(*operands.all[i].tensor, *operands.all[i].cell);
    for (int64_t i : weights_) {
      const Operand& one = operands.all[i];
      if (!one.is_foreign() && one.cell->pins == 0) detach(*one.tensor, *one.cell);
    }
    const bool is_fused = flag(package.options, NAME("fuse"));
    const py::object urgent = full && is_fused ? own(runtime->object_of(*full)) : py::object();

    for (const at::Tensor& result : results) make_ours(result);
    if (!is_fused) {
      const Ref<Cell> written = results.empty() ? cells[mutated_.at(0)] : cells.back();
      while (Segment* segment = written->writer.segment) flush(*segment, NAME("fuse is off").text);
    } else if (urgent) {
      InsideDispatch state;
      package.enforce_budgets(urgent);
    }
    put_results(operands, results, arguments.size(), stack);
    return true;
  }

  const Recipe* recipe = nullptr;
  bool is_heavy, is_library_call;
  py::object refusal;  // if there is no recipe: the reason, or None

 private:
  bool read_scalars(Values arguments, auto& scalars) const {
    int64_t previous = -1;
    for (int64_t position : scalars_) {
      const bool is_second = std::exchange(previous, position) == position;
      auto number = as_number(arguments[position]);
      if (!number) {  // a complex one is listed twice
        const auto both = *as_complex(arguments[position]);
        number = Number::of(is_second ? both.imag() : both.real());
      }
      const double value = scalars.emplace_back(*number).real;
      if (std::isinf(value) ? !takes_infinity_ : !(low_ <= value && value <= high_)) return false;
    }
    return true;
  }

  bool has_room(const Device& device, const int64_t* layouts) const {
    int64_t nbytes = 0;
    for (const auto& [dtype, rank] : results_) {
      nbytes += span_of({layouts, rank}, {layouts + rank, rank}) * c10::elementSize(dtype);
      layouts += 2 * rank;
    }
    if (nbytes <= device.credit) return true;
    InsideDispatch state;
    return package.has_room(py::handle(device.object), nbytes).ptr() == Py_True && may_act();
  }

  bool has_valid_indices(const Operands& operands, const int64_t* outputs) const {
    for (const auto& [dtype, rank] : results_) outputs += 2 * rank;
    for (int64_t operand : indices_) {
      if (!is_seen_in(operands.all[operand], {outputs[0], outputs[1], outputs[2]})) return false;
      outputs += 3;
    }
    return !indices_.empty();
  }

  static bool is_ready(const Operand& one) {
    Cell& cell = *one.cell;
    const auto is_running = [](const Use& use) {
      return use.segment && runtime->is_running(*use.segment);
    };
    if (cell.error || is_running(cell.writer)) return false;
    if (cell.nbytes > cell.device->largest_buffer / 2) return false;
    if (cell.attached && !cell.buffer) {
      const bool is_small = !cell.device->is_host && cell.nbytes <= package.small_bytes;
      if (!is_small || cell.pins || !upload(cell, one.tensor->storage().data())) return false;
    }
    return !one.is_written || (cell.pins == 0 && std::ranges::none_of(cell.readers, is_running));
  }

  static bool upload(Cell& cell, const void* values) {
    if (!cell.device->is_host && is_watched()) return false;
    if (!runtime->fill(cell, values)) return cell.buffer = {}, false;
    return count_in(package.counters, NAME("bytes_to_device").text, cell.nbytes), true;
  }

  // A copy of a small operand that others may write to, or null.
  static Ref<Cell> snapshot(const Operand& one, Device* device, bool is_read) {
    const int64_t nbytes = is_read ? extent_of(*one.tensor) : 0;
    if (one.is_written || nbytes < 0 || nbytes > package.snapshot_bytes) return {};
    Ref<Cell> cell(runtime->new_cell(device, nbytes, false));
    return upload(*cell.get(), nbytes ? one.tensor->const_data_ptr() : nullptr) ? cell : nullptr;
  }

  bool may_overlap(c10::ArrayRef<Cell*> cells, const Words& inputs) const {
    const auto is_shared = [&](int64_t operand) {
      return std::ranges::count(cells, cells[operand]) > 1;
    };
    if (std::ranges::none_of(mutated_, is_shared)) return false;
    Words asked, none;
    asked.append(inputs);
    for (Cell* cell : cells) asked.push_back(std::ranges::find(cells, cell) - cells.begin());
    const auto is_harmless = Variants<py::object>::find(harmless_, asked.data(), none);
    return !is_harmless || is_harmless->ptr() != Py_True;
  }

  void put_results(const Operands& operands, std::span<at::Tensor> results, size_t argument_count,
                   torch::jit::Stack* stack) const {
    c10::SmallVector<at::Tensor, 3> returned;
    const int64_t given = operands.all.size();
    for (int64_t i : returned_) {
      returned.push_back(i < 0       ? at::Tensor()
                         : i < given ? *operands.all[i].tensor
                                     : std::move(results[i - given]));
    }
    torch::jit::drop(*stack, argument_count);
    for (at::Tensor& tensor : returned) stack->emplace_back(std::move(tensor));
  }

  py::object object_, harmless_;
  std::vector<int64_t> mutated_, weights_, scalars_, returned_, indices_;
  std::vector<char> is_read_;
  std::vector<std::pair<c10::ScalarType, size_t>> results_;  // with their ranks
  double low_, high_;
  bool takes_infinity_, checks_data_;
};

}  // namespace eagerbackend
