// `recompute` runs a function on the tape, notes which tracked values from outside it has read, and
// replaces all its steps by one that has those values for inputs. Arguments and captured tensors
// are thus treated alike. That step's pullback runs the function again, and sweeps the new steps.
#include "pullback/recompute.h"

#include "autograd/journal.h"
#include "autograd/sweep.h"
#include "core/freeing.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

using Results = std::vector<Tensor>;
using Nodes = std::vector<std::shared_ptr<Node>>;

/// Tells the results of two runs apart without keeping either. Ops give the same bits on every run,
/// so it holds the sum of the bits as integers and, since that misses a shuffle, a few of them.
Tensor fingerprint(const Tensor& y) {
  constexpr int64_t samples = 32;
  const auto wide = std::make_shared<Array>(
      item_size(y.dtype()) < 4 ? y.array().astype(DType::float32) : y.array());
  const int64_t count = wide->bytes() / 4;
  const Tensor words(Array::borrow(wide->data(), {count}, DType::int32, y.device(), wide));
  return concat({sum(words, 0, /*keepdims=*/true), slice(words, 0, 0, count, count / samples + 1)});
}

/// One recorded run of the function.
struct Run {
  Run(const FunctionOf<Results>& f, Tensors xs, Journal& journal, JournaledRun::Kind kind) {
    // A throwaway node gives the sequence number at which this run starts.
    const int64_t start = Node("", Array::empty({}, DType::float32)).sequence;
    {
      const ComputingResult values_read_are_constants;
      const Recording on(true);
      const JournaledRun journaled(journal, kind);
      results = f(xs);
    }
    const auto is_outside = [&](const std::shared_ptr<Node>& node) {
      return node && (node->sequence < start || node->is_leaf);
    };
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].node() && !is_outside(results[i].node())) computed.push_back(i);
    }
    steps = steps_behind(results, start);
    for (const auto& step : steps) {
      std::ranges::copy_if(step->inputs, std::back_inserter(sources), is_outside);
    }
    std::ranges::sort(sources, {}, &Node::sequence);
    sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
  }

  Results results;
  std::vector<size_t> computed;  // the places of the tracked results that `steps` made
  Nodes steps;
  Nodes sources;  // the tracked values from outside that the steps read, oldest first
};

/// An identity step after `source`. A sweep that stops at it gives the gradient through the steps
/// that read it, and none through another source that was computed from this one.
std::shared_ptr<Node> stand_in_for(const std::shared_ptr<Node>& source) {
  auto node = make_chained<Node>("input", Array::empty({}, source->dtype));
  node->shape = source->shape;
  node->device = source->device;
  node->inputs = {source};
  node->pullback = [](const Tensor& g, const Tensor&, Needed) { return Gradients{g}; };
  return node;
}

/// A step has one output, so several results are flattened and joined into one. After them comes a
/// flag for each, whose cotangent is not 0 if that result was used.
Tensor packed(Tensors ys) {
  if (ys.size() == 1) return ys[0].detach();
  Results flat;
  for (const Tensor& y : ys) flat.push_back(to(reshape(y.detach(), {y.size()}), ys[0].device()));
  flat.push_back(zeros({std::ssize(ys)}, ys[0].dtype(), ys[0].device()));
  return concat(flat);
}

/// Takes the results apart again, or their joint cotangent.
Results unpacked(const Tensor& joined, Tensors like) {
  if (like.size() == 1) return {joined};
  Results parts;
  int64_t first = 0;
  for (const Tensor& y : like) {
    const Tensor part = reshape(slice(joined, 0, first, first + y.size()), y.shape());
    parts.push_back(to(astype(part, y.dtype()), y.device()));
    first += y.size();
  }
  return parts;
}

Tensor flags_of(const Tensor& joined, Tensors ys) { return slice(joined, 0, -std::ssize(ys)); }

/// `part` itself, as a step whose pullback also raises `flag`.
Tensor flagged(const Tensor& part, const Tensor& flag) {
  return record("recompute_result", part.array(), {part, flag},
                [raised = ones_like(flag)](const Tensor& g, Needed) {
                  return Gradients{g, raised};
                });
}

Results computed_results(const Run& run) {
  Results ys;
  for (const size_t i : run.computed) ys.push_back(run.results[i]);
  return ys;
}

/// The pullback of the one step.
struct SecondRun {
  Gradients operator()(const Tensor& g, Needed needed) const {
    std::map<const Node*, std::shared_ptr<Node>> stand_ins;
    std::map<const Node*, size_t> targets;  // the place among the inputs of each that is needed
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto& stand_in = stand_ins[sources[i].get()] = stand_in_for(sources[i]);
      if (needed[i]) targets[stand_in.get()] = i;
    }

    Journal replayed = journal;
    const Run run(f, xs, replayed, JournaledRun::Kind::replay);
    const Results ys = computed_results(run);
    check_repeated(run.sources, ys);
    for (const auto& step : run.steps) {
      for (auto& input : step->inputs) {
        if (stand_ins.contains(input.get())) input = stand_ins[input.get()];
      }
    }

    // A result that nobody used is left out, or an infinite slope of it would turn its 0 into NaN.
    Results used, cotangents;
    const Results parts = unpacked(g, ys);
    const std::vector<int64_t> uses =
        ys.size() == 1 ? std::vector<int64_t>{1} : (flags_of(g, ys) != 0).to_vector<int64_t>();
    for (size_t i = 0; i < ys.size(); ++i) {
      if (uses[i] == 0) continue;
      used.push_back(ys[i]);
      cotangents.push_back(parts[i]);
    }
    const SweepRequest request{
        .call = "recompute",
        .outputs = used,
        .seeds = cotangents,
        .is_target = [&](const Node& node) { return targets.contains(&node); },
        .oldest = stand_ins[sources[0].get()]->sequence,
        .free_saved = !is_recording()};
    Gradients out(needed.size());
    for (const auto& [node, gradient] : sweep(request)) out[targets[node.get()]] = gradient;
    return out;
  }

  void check_repeated(const Nodes& new_sources, Tensors ys) const {
    bool is_same = new_sources == sources && ys.size() == fingerprints.size();
    for (size_t i = 0; is_same && i < ys.size(); ++i) {
      is_same = to_text(ys[i]) == descriptions[i] &&
                fingerprint(ys[i]).to_vector<int64_t>() == fingerprints[i].to_vector<int64_t>();
    }
    if (is_same) return;
    throw RuntimeError(
        "recompute: the function did something else when the backward pass ran it again. Draw its "
        "random numbers from pullback's Random, make its parameters outside it, and keep the "
        "variables that it captures and the modes of its modules as they are until then.");
  }

  FunctionOf<Results> f;
  Results xs;
  Journal journal;
  Nodes sources;
  std::vector<std::string> descriptions;  // of each computed result of the first run
  Results fingerprints;                   // likewise
};

/// The step's inputs: the sources, with their values where they are arguments, and then the
/// constant arguments. Only observers look at the values.
Results inputs_of(const Run& run, Tensors xs) {
  Results inputs;
  for (const auto& source : run.sources) {
    const auto argument = std::ranges::find(xs, source, &Tensor::node);
    inputs.push_back(argument != xs.end() ? *argument : Tensor(Array(), source));
  }
  std::ranges::remove_copy_if(xs, std::back_inserter(inputs), &Tensor::requires_grad);
  return inputs;
}

}  // namespace

std::vector<Tensor> recompute_several(const FunctionOf<Results>& f, Tensors xs) {
  if (!is_recording()) return f(xs);
  Journal journal;
  const Run run(f, xs, journal, JournaledRun::Kind::first);
  if (run.sources.empty()) return run.results;

  const Call call("recompute");
  const Results ys = computed_results(run);
  SecondRun second{f, {xs.begin(), xs.end()}, std::move(journal), run.sources};
  for (const Tensor& y : ys) {
    second.descriptions.push_back(to_text(y));
    second.fingerprints.push_back(fingerprint(y));
  }
  const Tensor joined =
      record("recompute", packed(ys).array(), inputs_of(run, xs), std::move(second));
  const Results parts = unpacked(joined, ys);
  const Results flags = ys.size() > 1 ? unstack(flags_of(joined, ys)) : Results();

  Results results = run.results;
  for (size_t i = 0; i < parts.size(); ++i)
    results[run.computed[i]] = flags.empty() ? parts[i] : flagged(parts[i], flags[i]);
  return results;
}

Tensor recompute(const Function& f, Tensors xs) {
  return recompute_several([f](Tensors given) { return Results{f(given)}; }, xs)[0];
}

}  // namespace pullback
