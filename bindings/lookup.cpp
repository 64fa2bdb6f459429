// Binds the lookups. pullback/_pyramid.py wraps the class.
#include "bindings/define.h"
#include "ops/correlation_pyramid.h"

namespace pullback::python {

template <>
struct Reader<const CorrelationPyramid*> {
  static std::string annotation() { return "Any"; }
  static const CorrelationPyramid* read(const Argument& argument) {
    return argument.value.cast<const CorrelationPyramid*>();
  }
};

namespace {

const Bindings bindings([](py::module_& m) {
  const py::class_<CorrelationPyramid> type(m, "_Pyramid");
  def(m, "_CorrelationPyramid(fmap1, fmap2, num_levels, radius)", "",
      [](const Tensor& fmap1, const Tensor& fmap2, int64_t num_levels, int64_t radius) {
        return CorrelationPyramid(fmap1, fmap2, {num_levels, radius});
      });
  def(type, "_CorrelationPyramid(self, coords)", "",
      [](const CorrelationPyramid* self, const Tensor& coords) { return (*self)(coords); });
  def(m, "_lookup_in_levels(fmap1, levels, coords, num_levels, radius)", "",
      [](const Tensor& fmap1, const Tensor& levels, const Tensor& coords, int64_t num_levels,
         int64_t radius) {
        return lookup_in_levels(fmap1, levels, coords, {num_levels, radius});
      });
  def(m, "correlation_lookup(fmap1, fmap2, coords, num_levels=4, radius=4)",
      "One lookup in a `CorrelationPyramid` of its own, which has the formula. For several\n"
      "lookups in the same maps, make the pyramid once.",
      [](const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords, int64_t num_levels,
         int64_t radius) {
        return correlation_lookup(fmap1, fmap2, coords, {num_levels, radius});
      });
  def(m, "deformable_attention(value, shapes, locations, weights)",
      "Deformable DETR's multi-scale attention: each of Q queries takes, for each of M heads, a\n"
      "weighted sum of P samples from each of L levels. It gives `[N, Q, M * D]`.\n\n"
      "`value` `[N, S, M, D]` holds the levels' cells, one level after another and row by row.\n"
      "`shapes` lists each level's `(H, W)`, as pairs or an integer tensor. `locations`\n"
      "`[N, Q, M, L, P, 2]` is `(x, y)`, from 0 to 1 across a level, with zeros outside it.\n"
      "`weights` `[N, Q, M, L, P]` is used as given, with no softmax.",
      [](const Tensor& value, const std::vector<Shape>& shapes, const Tensor& locations,
         const Tensor& weights) {
        std::vector<Pair> pairs;
        for (const Shape& shape : shapes) {
          if (shape.rank() != 2) {
            throw ValueError("deformable_attention: shapes must list a pair (H, W) for each ",
                             "level, as in [(4, 6)] for one level, but an item has ", shape.rank(),
                             shape.rank() == 1 ? " number." : " numbers.");
          }
          pairs.emplace_back(shape[0], shape[1]);
        }
        return deformable_attention(value, pairs, locations, weights);
      });
  def(m,
      "deform_conv2d(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None)",
      "torchvision's deformable convolution: `conv2d` of `input` `[N, C, H, W]`, in which each\n"
      "tap reads where `offset` has moved it, by linear interpolation with zeros outside.\n\n"
      "The channels are cut into G equal groups, each with offsets of its own. For tap\n"
      "`t = i * kw + j` of group g, channels `2 * (g * kh * kw + t)` and the next of `offset`\n"
      "`[N, 2 * G * kh * kw, H', W']` are `(dy, dx)`. Channel `g * kh * kw + t` of `mask`\n"
      "multiplies what is read there. G, and the groups of `weight`\n"
      "`[out, C / groups, kh, kw]`, follow from the shapes and need not be the same.",
      [](const Tensor& input, const Tensor& offset, const Tensor& weight,
         const std::optional<Tensor>& bias, Pair stride, Pair padding, Pair dilation,
         const std::optional<Tensor>& mask) {
        return deform_conv2d(input, offset, weight, bias.value_or(none),
                             {stride, padding, dilation}, mask.value_or(none));
      });
});

}  // namespace
}  // namespace pullback::python
