#include "pullback/transforms.h"

#include <unordered_set>

#include "core/backend.h"
#include "core/kernels/movement.h"
#include "core/loop.h"

namespace pullback {
namespace {

/// One recorded run of a function on fresh arguments.
struct Run {
  Run(const char* call, const Function& f, Tensors xs) {
    if (xs.empty()) throw ValueError(call, ": there is nothing to differentiate by.");
    for (const Tensor& x : xs) {
      const Call named(call);
      arguments.push_back(watch(x));
    }
    const Recording on(true);
    y = f(arguments);
    if (!y || !is_float(y.dtype())) {
      throw TypeError(call, ": the function must give a float tensor, but gave ", y, ".");
    }
    sees_outside = depend_on_outside({y})[0];
  }

  /// For each result, whether it depends on a parameter, or on a step from before the arguments.
  std::vector<bool> depend_on_outside(Tensors results) const {
    const int64_t first = arguments[0].node()->sequence;
    std::unordered_set<const Node*> dependent;
    const auto depends = [&](const std::shared_ptr<Node>& node) {
      return node && (node->sequence < first || node->is_leaf || dependent.contains(node.get()));
    };
    for (const auto& step : steps_behind(results, first)) {
      if (std::any_of(step->inputs.begin(), step->inputs.end(), depends)) {
        dependent.insert(step.get());
      }
    }
    std::vector<bool> found;
    for (const Tensor& result : results) found.push_back(depends(result.node()));
    return found;
  }

  Tensor value() const { return sees_outside && is_recording() ? y : y.detach(); }

  /// `gradients`, recorded only where someone outside could differentiate them.
  Gradients pull(Tensors ys, Tensors xs, Tensors cotangents) const {
    const bool tracked_seed =
        std::any_of(cotangents.begin(), cotangents.end(), std::mem_fn(&Tensor::requires_grad));
    Gradients out = gradients(ys, xs, cotangents, is_recording() && (sees_outside || tracked_seed));
    if (tracked_seed) return out;
    const std::vector<bool> dependent = depend_on_outside(out);
    for (size_t i = 0; i < out.size(); ++i) {
      if (!dependent[i]) out[i] = out[i].detach();
    }
    return out;
  }

  std::vector<Tensor> arguments;
  Tensor y;
  bool sees_outside;
};

void check_like(const char* call, const char* what, const Tensor& given, const Tensor& wanted) {
  if (!given || given.shape() != wanted.shape()) {
    throw ValueError(call, ": the ", what, " must be like ", wanted, ", but is ", given, ".");
  }
}

/// A Jacobian's row as part of the whole, and the reverse: each is the other's pullback.
Tensor join_rows(Tensors rows, const Shape& shape, const Tensor& like);

Tensor row_of(const Tensor& whole, int64_t row, int64_t rows, const Tensor& like) {
  const auto* first = static_cast<const std::byte*>(whole.array().data());
  Array out = Array::from_strided(first + row * like.array().bytes(), like.shape(),
                                  dense_strides(like.shape()), like.dtype(), like.device());
  return record("jacobian row", std::move(out), {whole},
                [row, rows, shape = whole.shape()](const Tensor& g, Needed) {
                  std::vector<Tensor> parts(rows);
                  parts[row] = g;
                  return Gradients{join_rows(parts, shape, g.detach())};
                });
}

Tensor join_rows(Tensors rows, const Shape& shape, const Tensor& like) {
  Array out = Array::full(shape, 0, like.dtype(), like.device());
  auto* next = static_cast<std::byte*>(out.mutable_data());
  const int64_t size = like.size();
  for (const Tensor& row : rows) {
    if (row && size > 0) {
      launch(like.device(), kernel::Copy{item_size(like.dtype()), flat_loop(size, size, size),
                                         row.array().data(), next});
    }
    next += like.array().bytes();
  }
  return record("jacobian", std::move(out), rows, [like](const Tensor& g, Needed needed) {
    Gradients parts(needed.size());
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
      if (needed[i]) parts[i] = row_of(g, i, std::ssize(parts), like);
    }
    return parts;
  });
}

}  // namespace

Vjp vjp(const Function& f, Tensors xs) {
  const Run run("vjp", f, xs);
  return {run.value(), [run](const Tensor& cotangent) {
            if (cotangent || run.y.size() != 1) check_like("vjp", "cotangent", cotangent, run.y);
            return run.pull({run.y}, run.arguments, {cotangent});
          }};
}

Jvp jvp(const Function& f, Tensors xs, Tensors tangents) {
  if (xs.size() != tangents.size()) {
    throw ValueError("jvp: ", xs.size(), " arguments came with ", tangents.size(),
                     " tangents. Give one for each.");
  }
  for (size_t i = 0; i < xs.size(); ++i) check_like("jvp", "tangent", tangents[i], xs[i]);
  const Run run("jvp", f, xs);
  // The pullback is linear in its cotangent u, so its own pullback, at any u, is the Jacobian.
  const Tensor u = watch(Tensor(Array::full(run.y.shape(), 1, run.y.dtype(), run.y.device())));
  const Gradients pulled = gradients(run.y, run.arguments, u, true);
  return {run.value(), run.pull(pulled, {u}, tangents)[0]};
}

namespace {

ValueAndGrad differentiate(const char* call, const Function& f, const std::vector<int>& argnums,
                           Tensors xs) {
  std::vector<Tensor> chosen, all(xs.begin(), xs.end());
  std::unordered_set<int> seen;
  for (const int argnum : argnums) {
    if (argnum < 0 || argnum >= std::ssize(xs) || !seen.insert(argnum).second) {
      throw ValueError(call, ": argnums must be distinct positions among the ", xs.size(),
                       " arguments, but holds ", argnum, ".");
    }
    chosen.push_back(xs[argnum]);
  }
  const auto of_chosen = [&](Tensors fresh) {
    for (size_t i = 0; i < fresh.size(); ++i) all[argnums[i]] = fresh[i];
    return f(all);
  };
  const Run run(call, of_chosen, chosen);
  if (run.y.size() != 1) {
    throw ValueError(call, ": the function must give one number, but gave ", run.y,
                     ". Reduce it, or use vjp or jacobian.");
  }
  return {run.value(), run.pull({run.y}, run.arguments, {none})};
}

}  // namespace

FunctionOf<ValueAndGrad> value_and_grad(Function f, std::vector<int> argnums) {
  return [f = std::move(f), argnums = std::move(argnums)](Tensors xs) {
    return differentiate("value_and_grad", f, argnums, xs);
  };
}

Function grad(Function f, int argnum) {
  return [f = std::move(f), argnum](Tensors xs) {
    return differentiate("grad", f, {argnum}, xs).gradients[0];
  };
}

Tensor jacobian(const Function& f, const Tensor& x) {
  const Run run("jacobian", f, {x});
  const Tensor& y = run.y;
  const Shape shape = y.shape() + x.shape();
  {
    const Call call("jacobian");
    Array::empty(shape, x.dtype(), x.device());  // refuses what is too large before the long loop
  }
  std::vector<Tensor> rows;
  std::vector<float> unit(y.size());
  for (float& one : unit) {
    one = 1;
    rows.push_back(run.pull({y}, run.arguments, {tensor(unit, y.shape(), y.device())})[0]);
    one = 0;
  }
  return join_rows(rows, shape, x.detach());
}

Function custom_op(std::string name, Function forward, FunctionOf<Gradients> pullback) {
  return [name = std::move(name), forward = std::move(forward),
          pullback = std::move(pullback)](Tensors xs) {
    std::vector<Tensor> saved(xs.begin(), xs.end()), constants;
    for (const Tensor& x : xs) constants.push_back(x.detach());
    const Tensor y = [&] {
      const ComputingResult computing;
      return forward(constants);
    }();
    return record(name, y.array(), xs, [saved, pullback](const Tensor& g, Needed) {
      std::vector<Tensor> arguments{g};
      arguments.insert(arguments.end(), saved.begin(), saved.end());
      return pullback(arguments);
    });
  };
}

}  // namespace pullback
