// The rotation of a range of tokens, a tile at a time, walking memory in its own order.
//
// Each instruction set compiles this again with its own flags. All of it is in an unnamed namespace
// and uses no library template, so that no code for one instruction set is shared with another.
#pragma once

#include "cpu/coefficients.h"

namespace rope::cpu {
namespace {

// The rows of one head for a tile's tokens.
template <class T>
struct Panel {
  T* data;
  int64_t row_stride, channel_stride;
};

template <class T>
void copy_panel(Panel<const T> from, Panel<T> to, int rows, int channels) {
  const bool along_rows = (from.row_stride < from.channel_stride && from.row_stride != 0) ||
                          (to.row_stride < to.channel_stride && to.row_stride != 0);
  if (along_rows) {
    from = {from.data, from.channel_stride, from.row_stride};
    to = {to.data, to.channel_stride, to.row_stride};
  }
  for (int i = 0; i < (along_rows ? channels : rows); ++i) {
    const T* source = from.data + i * from.row_stride;
    T* target = to.data + i * to.row_stride;
    const int count = along_rows ? rows : channels;
    if (from.channel_stride == 0 && to.channel_stride == 1) {  // the gradient of a sum
      const T value = *source;
      for (int j = 0; j < count; ++j) target[j] = value;
    } else {
      for (int j = 0; j < count; ++j)
        target[j * to.channel_stride] = source[j * from.channel_stride];
    }
  }
}

template <class S, class T, class P>
class TileWalker {
 public:
  TileWalker(const Params& p, const Tiling& tiling, char* scratch)
      : p_(p),
        tiling_(tiling),
        source_(p, reinterpret_cast<double*>(scratch)),
        coefficients_(reinterpret_cast<Real<T>*>(scratch + tiling.coefficients_at)),
        staging_(reinterpret_cast<T*>(scratch + tiling.staging_at)) {}

  void run(int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += count_) {
      const int64_t outer = i / tiling_.inner, inner = i % tiling_.inner;
      batch_ = tiling_.batch_is_inner ? inner : outer;
      token_ = tiling_.batch_is_inner ? outer : inner;
      count_ = int(smaller(smaller(end - i, tiling_.inner - inner), int64_t{tiling_.tile_tokens}));
      // Padding comes last in a packed batch, and a tile is all padding or none.
      padding_ = is_padding(p_.positions, token_);
      while (count_ > 1 && is_padding(p_.positions, token_ + count_ - 1) != padding_) --count_;
      if (p_.angles.per_head()) {
        for (int64_t head = 0; head < p_.operands[0].heads; ++head) {
          prepare(head);
          for (int x = 0; x < p_.operand_count; ++x) walk(p_.operands[x], head, 1);
        }
      } else {
        prepare(0);
        for (int x = 0; x < p_.operand_count; ++x) walk(p_.operands[x], 0, p_.operands[x].heads);
      }
    }
  }

 private:
  void prepare(int64_t head) {
    for (int i = 0; i < count_ && !padding_ && p_.pairs > 0; ++i) {
      source_.fill(coefficients_ + i * source_.values_per_token(),
                   batch_ + (tiling_.batch_is_inner ? i : 0),
                   token_ + (tiling_.batch_is_inner ? 0 : i), head);
    }
  }

  template <class E>
  Panel<E> panel(E* data, const Strides& s, int64_t head) const {
    return {data + s.row(batch_, token_, head), tiling_.batch_is_inner ? s.batch : s.token,
            s.channel};
  }

  void walk(const Operand& x, int64_t first_head, int64_t heads) {
    Panel<const T> in = panel(static_cast<const T*>(x.in), x.in_strides, first_head);
    Panel<T> out = panel(static_cast<T*>(x.out), x.out_strides, first_head);
    const int64_t in_head = x.in_strides.head, out_head = x.out_strides.head;
    if (is_staged(x)) {
      for (int64_t h = 0; h < heads; ++h, in.data += in_head, out.data += out_head) staged(in, out);
    } else if (heads > 1 && (count_ == 1 || out_head < out.row_stride)) {
      for (int i = 0; i < count_; ++i, in.data += in.row_stride, out.data += out.row_stride) {
        const auto* values = coefficients_ + i * source_.values_per_token();
        rows(in.data, in_head, out.data, out_head, heads, values, 0);
      }
    } else {
      for (int64_t h = 0; h < heads; ++h, in.data += in_head, out.data += out_head) tile(in, out);
    }
  }

  void staged(Panel<const T> in, Panel<T> out) {
    const int channels = p_.head_dim;
    const Panel<T> gathered{staging_, channels, 1};
    const Panel<T> result{staging_ + int64_t{count_} * channels, channels, 1};
    if (in.channel_stride != 1) {
      copy_panel(in, gathered, count_, channels);
      in = {gathered.data, channels, 1};
    }
    tile(in, out.channel_stride == 1 ? out : result);
    if (out.channel_stride != 1) copy_panel<T>({result.data, channels, 1}, out, count_, channels);
  }

  void tile(Panel<const T> in, Panel<T> out) {
    rows(in.data, in.row_stride, out.data, out.row_stride, count_, coefficients_,
         source_.values_per_token());
  }

  // The hot loop: `count` rows, each with its own coefficients unless `values_step` is 0.
  __attribute__((noinline)) void rows(const T* in, int64_t in_step, T* out, int64_t out_step,
                                      int64_t count, const Real<T>* values,
                                      int64_t values_step) const {
    const int pairs = padding_ ? 0 : p_.pairs;
    const int start = p_.rotary_start, end = start + 2 * pairs, after = p_.head_dim - end;
    const bool copies = in != out && start + after > 0;
    CoefficientRow<Real<T>> k = source_.view(values);
    for (; count > 0; --count, in += in_step, out += out_step) {
      if (copies) copy_run(in, out, start);
      rotate_row<S, T, P>(in + start, out + start, pairs, k);
      if (copies) copy_run(in + end, out + end, after);
      k = {k.cos_a + values_step, k.cos_b + values_step, k.sin_a + values_step,
           k.sin_b + values_step};
    }
  }

  const Params& p_;
  const Tiling& tiling_;
  const CoefficientSource<S, T, P> source_;
  Real<T>* const coefficients_;
  T* const staging_;
  // The tile at hand.
  int64_t batch_ = 0, token_ = 0;
  int count_ = 0;
  bool padding_ = false;
};

template <class Visitor>
ROPE_INLINE void with_flag(bool flag, Visitor visit) {
  flag ? visit(std::true_type{}) : visit(std::false_type{});
}

template <class Simd>
void rope_tokens(const Params& p, const Tiling& tiling, int64_t begin, int64_t end, char* scratch) {
  with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    using S = std::conditional_t<sizeof(T) == 8, Portable<double, 4>, Simd>;
    with_flag(p.adjacent_in, [&](auto in) {
      with_flag(p.adjacent_out, [&](auto out) {
        using P = Pairing<decltype(in)::value, decltype(out)::value>;
        TileWalker<S, T, P>(p, tiling, scratch).run(begin, end);
      });
    });
  });
}

}  // namespace
}  // namespace rope::cpu
