#include "host/two_bit.h"

#include <limits>

#include "host/scalars.h"
#include "host/stream.h"

namespace hvd {
namespace {

constexpr size_t kReportedAtOnce = 64 * 1024;  // elements, so that several threads can update a tensor

template <class T, class Code>
class TwoBit final : public Flow {
 public:
  TwoBit(Transfer& transfer, const Recipe& given, size_t ranks)
      : Flow({given.wire, given.wire, Combiner::kSum, 1, {}}),
        zero_(int(ranks)),
        transfer_(transfer),
        residuals_(transfer.residuals()),
        bound_(rounded(given.threshold)),
        worth_(rounded(given.threshold * given.prescale * given.after.factor / double(given.after.divisor))),
        coded_(coded_rows(transfer.rows, given)),
        codes_(coded_, recipe),
        own_overflow_(coded_.size()),
        any_overflow_(coded_.size()) {
    count = codes_.count;
    largest_code = 2;
  }

  void pack(Span piece, Span part, char* to) const override {
    codes_.each_row({piece.begin + part.begin, part.count}, [&](size_t row, Span span, size_t done) {
      const T* input = reinterpret_cast<const T*>(transfer_.rows[row].input);
      T* residual = reinterpret_cast<T*>(residuals_[row]);
      Code* codes = reinterpret_cast<Code*>(to) + done;
      const size_t values = values_in(row, span);
      std::optional<bool>& overflow = own_overflow_[row];
      with_simd([&] {
        if (!overflow) overflow = input && overflows(input, residual, length_of(row));
        if (!input || *overflow) std::fill_n(codes, values, 1);
        else encode(input + span.begin, residual + span.begin, codes, values, bound_);
      });
      if (values < span.count) codes[values] = *overflow;
    });
  }

  void unpack(Span piece, Span part, const char* from) const override {
    codes_.each_row({piece.begin + part.begin, part.count}, [&](size_t row, Span span, size_t done) {
      const Code* codes = reinterpret_cast<const Code*>(from) + done;
      const size_t values = values_in(row, span);
      if (T* output = output_of(row)) with_simd([&] { decode(codes, output + span.begin, values, zero_, worth_); });
      if (values < span.count) any_overflow_[row] = codes[values] != 0;
    });
  }

  void end(Span piece) const override {
    codes_.each_row(piece, [&](size_t row, Span span, size_t) {
      if (values_in(row, span) == span.count) return;
      const Span whole{0, length_of(row)};
      if (any_overflow_[row] && output_of(row)) {
        std::fill_n(output_of(row), whole.count, T(std::numeric_limits<Real>::quiet_NaN()));
      }
      for (size_t begin = 0; begin < whole.count; begin += kReportedAtOnce) {
        transfer_.on_summed(row, whole.clipped(begin, kReportedAtOnce));
      }
    });
  }

 private:
  using Real = Wide<T>;

  static Real rounded(double value) { return Real(T(Real(value))); }
  static Real total_of(T residual, T value) { return Real(T(Real(residual) + Real(value))); }

  static bool overflows(const T* input, const T* residual, size_t count) {
    // Values below this cannot round a residual up to infinity, so that need not be read.
    const Real harmless = std::is_same_v<T, Half> ? 8 : 0x1p100;
    int found = 0;
    for_streaming(count, [&](size_t i) { found |= !(std::abs(Real(input[i])) < harmless); }, input);
    if (!std::exchange(found, 0)) return false;
    for (size_t i = 0; i < count; ++i) found |= total_of(residual[i], input[i]) * 0 != 0;
    return found;
  }

  static void encode(const T* input, T* residual, Code* codes, size_t count, Real bound) {
    const auto one = [=](size_t i) {
      const Real total = total_of(residual[i], input[i]);
      const int code = int(total >= bound) - int(total <= -bound);
      residual[i] = T(total - Real(code) * bound);
      codes[i] = Code(code + 1);
    };
    for_streaming(count, one, input, residual);
  }

  static void decode(const Code* codes, T* output, size_t count, int zero, Real worth) {
    for_streaming(count, [=](size_t i) { output[i] = T(Real(int(codes[i]) - zero) * worth); }, output);
  }

  // Only their lengths are used.
  static std::vector<Row> coded_rows(std::vector<Row> rows, const Recipe& given) {
    for (Row& row : rows) {
      row.bytes = row.type == given.type ? (row.bytes / sizeof(T) + 1) * sizeof(Code) : 0;
      row.type = given.wire;
    }
    return rows;
  }

  size_t length_of(size_t row) const { return size_t(transfer_.rows[row].bytes) / sizeof(T); }
  size_t values_in(size_t row, Span span) const { return std::min(span.count, length_of(row) - span.begin); }
  T* output_of(size_t row) const { return reinterpret_cast<T*>(transfer_.rows[row].output); }

  const int zero_;  // the sum of the codes of 0
  Transfer& transfer_;
  const std::vector<char*> residuals_;
  const Real bound_, worth_;  // of one code, in the input and in the output
  const std::vector<Row> coded_;
  const Stream codes_;
  mutable std::vector<std::optional<bool>> own_overflow_;  // by row
  mutable std::vector<bool> any_overflow_;
};

template <class T>
std::unique_ptr<Flow> flow_of(Transfer& transfer, const Recipe& recipe, size_t ranks) {
  if (recipe.wire == DType::kInt8) return std::make_unique<TwoBit<T, uint8_t>>(transfer, recipe, ranks);
  return std::make_unique<TwoBit<T, uint32_t>>(transfer, recipe, ranks);
}

}  // namespace

std::unique_ptr<Flow> two_bit_flow(Transfer& transfer, const Recipe& recipe, size_t ranks) {
  if (recipe.type == DType::kFloat16) return flow_of<Half>(transfer, recipe, ranks);
  return recipe.type == DType::kFloat32 ? flow_of<float>(transfer, recipe, ranks) : flow_of<double>(transfer, recipe, ranks);
}

}  // namespace hvd
