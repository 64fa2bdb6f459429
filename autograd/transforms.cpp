// `grad`, `vjp`, `jvp` and `jacobian`. Each records one call of a function, and sweeps back from
// its result to its arguments.
#include "pullback/transforms.h"

#include <unordered_set>

#include "core/backend.h"
#include "core/kernels/movement.h"
#include "core/loop.h"

namespace pullback {
namespace {

/// One recorded call of a function. Each argument gets a fresh node, so the sweep finds the
/// derivative by that argument alone, even if the function also reaches the same tensor by
/// capturing it.
///
/// The subtle question is whether the results of a transform must be recorded in their turn:
///
///   grad(x -> x * x)(3)                   No. Nobody can differentiate this 6 by anything.
///   grad(grad(x -> x * x))(3)             The inner result must be: the outer grad tracks its x.
///   grad(a -> grad(x -> a * x)(3))(2)     The inner result must be, although its argument 3 is a
///                                         constant, because the function captured a tracked `a`.
///   grad(x -> w * x)(3)                   Yes, if w is a parameter: `backward` may follow.
///
/// Never recording would make the last three lose a derivative, silently. Always recording would
/// make the loop `x = x - rate * grad(f)(x)` keep every iteration's graph alive. And the third
/// shows that looking at the arguments is not enough. So we look at the tape, and ask whether the
/// result depends on a tracked value from outside this call. That is `sees_outside`.
struct RecordedCall {
  RecordedCall(const char* call, const Function& f, Tensors xs) {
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

  /// For each tensor, whether it depends on a node from outside this call. That is a node that is
  /// older than the first argument's, or else a parameter, which may be younger if `f` made it.
  std::vector<bool> depend_on_outside(Tensors results) const {
    const int64_t first = arguments[0].node()->sequence;
    std::unordered_set<const Node*> dependent;  // the nodes inside that depend on one outside
    const auto depends = [&](const std::shared_ptr<Node>& node) {
      return node && (node->sequence < first || node->is_leaf || dependent.contains(node.get()));
    };
    // Inputs come before their uses, so one pass is enough.
    for (const auto& step : steps_behind(results, first)) {
      if (std::any_of(step->inputs.begin(), step->inputs.end(), depends)) {
        dependent.insert(step.get());
      }
    }
    std::vector<bool> found;
    for (const Tensor& result : results) found.push_back(depends(result.node()));
    return found;
  }

  /// The function's result, as a constant unless the caller could differentiate it.
  Tensor value() const { return sees_outside && is_recording() ? y : y.detach(); }

  /// Like `gradients`, but each result is a constant unless the caller could differentiate it.
  Gradients pull(Tensors ys, Tensors xs, Tensors cotangents) const {
    // The caller's cotangents are the other way in which a tracked value can come from outside.
    const bool tracked_seed =
        std::any_of(cotangents.begin(), cotangents.end(), std::mem_fn(&Tensor::requires_grad));
    const bool create_graph = is_recording() && (sees_outside || tracked_seed);
    Gradients results = gradients(ys, xs, cotangents, create_graph);
    if (tracked_seed) return results;

    // x * x + w depends on w, but its gradient 2 x does not. So each gradient is tested again.
    const std::vector<bool> dependent = depend_on_outside(results);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!dependent[i]) results[i] = results[i].detach();
    }
    return results;
  }

  std::vector<Tensor> arguments;
  Tensor y;
  bool sees_outside;  // whether `y` depends on a tracked value from outside this call
};

void check_like(const char* call, const char* what, const Tensor& given, const Tensor& wanted) {
  if (!given || given.shape() != wanted.shape()) {
    throw ValueError(call, ": the ", what, " must be like ", wanted, ", but is ", given, ".");
  }
}

/// Stacks the rows of a Jacobian, with zeros for a row that is `none`. `like` has a row's shape,
/// dtype and device. This and `row_of` are each other's pullbacks.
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
  const RecordedCall run("vjp", f, xs);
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
  const RecordedCall run("jvp", f, xs);
  // With J for the Jacobian, a sweep from the cotangent u computes transpose(J) u. That is linear
  // in u, so a second sweep, back from the tangents v to u, gives J v whatever the value of u.
  const Tensor u = watch(Tensor(Array::full(run.y.shape(), 1, run.y.dtype(), run.y.device())));
  const Gradients pulled = gradients(run.y, run.arguments, u, /*create_graph=*/true);
  return {run.value(), run.pull(pulled, {u}, tangents)[0]};
}

namespace {

/// The value of `f(xs)`, and its gradient by the arguments at the positions `argnums`.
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
  const RecordedCall run(call, of_chosen, chosen);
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
  const RecordedCall run("jacobian", f, {x});
  const Tensor& y = run.y;
  const Shape shape = y.shape() + x.shape();
  {
    const Call call("jacobian");
    Array::empty(shape, x.dtype(), x.device());  // refuses what is too large before the long loop
  }
  // Row i is the gradient of element i of y, which a sweep from the i-th unit vector gives.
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
    auto rule = [saved, pullback](const Tensor& g, Needed) {
      std::vector<Tensor> arguments{g};
      arguments.insert(arguments.end(), saved.begin(), saved.end());
      return pullback(arguments);
    };
    // It is written as a plain call, even if it has the name of an operator.
    return written_as(record(name, y.array(), xs, std::move(rule)), [] { return ""; });
  };
}

}  // namespace pullback
