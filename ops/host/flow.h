// What passes through a route, seen as one flat array that is never made. It is cut into pieces, and each
// piece into parts. One rank ends up with the sums of a part, and the others then gather them.
#pragma once

#include <cmath>
#include <optional>

#include "host/kernels.h"
#include "queue/transfer.h"

namespace hvd {

struct Recipe {
  DType type, wire;
  Combiner combiner;
  double prescale;
  Scale after;
  double threshold = 0;  // of 2bit compression, whose codes have the wire's type
};

// A broadcast is a sum to which the other ranks add zeros, and in which those need not cross the network.
struct Root {
  size_t position;       // in the last tier
  bool is_own, is_here;  // it is this rank; it is this rank or shares its window
};

// Adds the time since the last lap to a phase.
class Stopwatch {
 public:
  void lap(double& phase) {
    const double time = now();
    phase += time - last_;
    last_ = time;
  }

 private:
  double last_ = now();
};

// A `piece` is a span of the flow, and a `part` counts from the start of its piece's memory.
class Flow {
 public:
  static constexpr size_t kAlignment = 128;  // bytes, of the parts

  explicit Flow(const Recipe& recipe)
      : type(scalar_type(recipe.type)), wire(scalar_type(recipe.wire)), item(item_size(wire)), recipe(recipe) {}
  virtual ~Flow() = default;

  virtual void pack(Span piece, Span part, char* to) const = 0;
  // Between the two halves: `own` has this rank's sums, and is left with what the others are to gather.
  virtual void turn_around(Span, char* /* own */) const {}
  virtual void unpack(Span piece, Span part, const char* from) const = 0;
  virtual void end(Span /* piece */) const {}
  // The piece's own memory, where it lies in one tensor that travels in its own type. A scaled input does not count.
  struct Memory {
    const char* input = nullptr;
    char* output = nullptr;
  };
  virtual Memory memory_of(Span) const { return {}; }

  // How long a piece may be if it has so many shares, each of about so many elements.
  virtual size_t longest_piece(size_t shares, size_t each) const { return shares * each; }
  // How long a piece or slice that starts here should be.
  virtual size_t length_from(size_t /* begin */, size_t most) const { return most; }

  // Where part `index` of so many starts. Equal fractions give equal places.
  virtual size_t bound(Span piece, size_t index, size_t parts) const {
    return index == parts ? piece.count : piece.count * index / parts / (kAlignment / item) * (kAlignment / item);
  }
  Span part(Span piece, Span which, size_t parts) const {
    const size_t begin = bound(piece, which.begin, parts);
    return {begin, bound(piece, which.begin + which.count, parts) - begin};
  }
  Span whole(Span piece) const { return part(piece, {0, 1}, 1); }

  // Each source has the sums of at most `each` values, and the result those of `total`, or of all.
  virtual void reduce(void* to, const std::vector<const void*>& from, size_t elements, size_t each,
                      std::optional<size_t> total) const {
    Scale scale = total ? Scale{1 / headroom(*total), 1} : recipe.after;
    scale.factor *= headroom(each);
    combine(to, from.data(), int(from.size()), elements, wire, recipe.combiner, scale);
  }

  // What a partial sum is divided by on its way. In float16 it could overflow although the average fits.
  double headroom(size_t summands) const {
    if (wire != DType::kFloat16 || recipe.combiner != Combiner::kSum) return 1;
    double power = 1;
    while (power < double(summands) && power * std::abs(recipe.after.factor) < double(recipe.after.divisor)) power *= 2;
    return power;
  }

  // A piece's memory may be longer than its span by so many elements.
  size_t slack() const { return owners * kAlignment / item; }

  const DType type, wire;
  const size_t item;  // in a piece's memory
  const Recipe recipe;
  size_t count = 0;
  size_t owners = 0;  // if set, a piece has so many parts, and it matters who sums which
  bool sums = true, gathers = true;
  size_t largest_code = 0;  // if set, each rank adds unsigned integers up to this, and their sums travel in few bits
  std::optional<Root> root;
};

}  // namespace hvd
