#include "powersgd/powersgd.h"

#include <limits>

#include "../../cuda/formulas.cu"
#include "../../cuda/powersgd_formulas.cu"
#include "host/stream.h"
#include "powersgd/products.h"

namespace hvd::powersgd {
namespace {

// Of a band of rows, which stays in the cache while it is cast, and until a fused update has read it.
constexpr size_t kBandElements = 32 * 1024;

template <class Real>
constexpr DType kTypeOf = sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64;

template <class Real>
double dot(const Real* a, const Real* b, size_t count) {
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += double(a[i]) * double(b[i]);
  return total;
}

// One matrix's step. A rank that has no gradient for it adds zeros to both sums.
template <class Real>
class Matrix {
 public:
  Matrix(Transfer& transfer, size_t index, char* residual, size_t height, size_t rank)
      : transfer_(transfer),
        row_(transfer.rows[index]),
        index_(index),
        height_(height),
        width_(size_t(row_.bytes) / item_size(row_.type) / height),
        rank_(rank),
        error_(reinterpret_cast<Real*>(residual)) {
    if (!row_.input) return;
    const size_t padded = (rank + kVectorsAtOnce - 1) / kVectorsAtOnce * kVectorsAtOnce;
    p_.resize(padded * height_);
    q_.resize(padded * width_);
    own_q_.resize(padded * width_);
  }

  // Returns the row for the first sum.
  Row find_p() {
    if (row_.input) {
      for (size_t k = 0; k < rank_; ++k) {
        for (size_t j = 0; j < width_; ++j) {
          q_[k * width_ + j] = kept_q()[k * width_ + j] + start_noise(unsigned(k), unsigned(j));
        }
      }
      each_band([&](size_t first, Rows<Real> band, Real*) { multiply(band, q(q_), p(first)); });
    }
    return row_of(p_, p_, height_);
  }

  // Returns the row for the second sum.
  Row find_q() {
    if (row_.input && (is_finite_ = make_p_orthonormal())) {
      each_band([&](size_t first, Rows<Real> band, Real*) { add_transposed_product(band, p(first), q(own_q_)); });
    }
    return row_of(own_q_, q_, width_);
  }

  void finish() {
    if (!row_.input) return;
    is_finite_ = is_finite_ && keep_q();
    each_band([&](size_t first, Rows<Real> band, Real* cast) {
      const Span span{first * width_, band.count * width_};
      char* output = row_.output + span.begin * item_size(row_.type);
      Real* result = cast ? cast : reinterpret_cast<Real*>(output);
      if (is_finite_) split(band, p(first), q(own_q_), q(q_), result);
      else std::fill_n(result, span.count, std::numeric_limits<Real>::quiet_NaN());
      if (cast) convert(output, row_.type, cast, kTypeOf<Real>, span.count, 1);
      transfer_.on_summed(index_, span);
    });
  }

 private:
  Factor<Real> p(size_t first_row) { return {p_.data() + first_row, rank_, height_}; }
  Factor<Real> q(std::vector<Real>& which) const { return {which.data(), rank_, width_}; }
  Real* kept_q() const { return error_ + height_ * width_; }

  Row row_of(std::vector<Real>& input, std::vector<Real>& output, size_t length) const {
    const auto memory = [](auto& each) { return each.empty() ? nullptr : reinterpret_cast<char*>(each.data()); };
    return {memory(input), memory(output), int64_t(rank_ * length * sizeof(Real)), kTypeOf<Real>, kCpu};
  }

  // Calls visitor(first row, band, the band's gradient if that is a wider copy and otherwise null).
  template <class Visitor>
  void each_band(Visitor visitor) const {
    const size_t most = std::min(height_, std::max<size_t>(kBandElements / width_ / 4, 1) * 4);
    std::vector<Real> cast(row_.type == kTypeOf<Real> ? 0 : most * width_);
    for (size_t first = 0; first < height_; first += most) {
      const char* input = row_.input + first * width_ * item_size(row_.type);
      const size_t rows = std::min(most, height_ - first);
      Rows<Real> band{reinterpret_cast<const Real*>(input), error_ + first * width_, rows, width_};
      if (!cast.empty()) {
        convert(cast.data(), kTypeOf<Real>, input, row_.type, band.count * width_, 1);
        band.gradient = cast.data();
      }
      visitor(first, band, cast.empty() ? nullptr : cast.data());
    }
  }

  // This and the next return whether the sum is finite.
  bool make_p_orthonormal() {
    std::vector<double> dots(rank_ * rank_), weights(rank_ * rank_);
    for (size_t k = 0; k < rank_; ++k) {
      for (size_t b = 0; b <= k; ++b) dots[k * rank_ + b] = dot(&p_[k * height_], &p_[b * height_], height_);
    }
    if (!find_orthonormal_weights(dots.data(), weights.data(), rank_)) return false;
    for (size_t i = 0; i < height_; ++i) apply_weights(weights.data(), rank_, &p_[i], height_);
    return true;
  }

  bool keep_q() {
    std::vector<double> squares(rank_);
    for (size_t k = 0; k < rank_; ++k) {
      if (!std::isfinite(squares[k] = dot(&q_[k * width_], &q_[k * width_], width_))) return false;
    }
    for (size_t k = 0; k < rank_; ++k) {
      const double scale = unit_scale(squares[k]);
      for (size_t at = k * width_; at < (k + 1) * width_; ++at) kept_q()[at] = Real(q_[at] * scale);
    }
    return true;
  }

  Transfer& transfer_;
  const Row row_;
  const size_t index_, height_, width_, rank_;
  Real* const error_;
  std::vector<Real> p_, q_, own_q_;
  bool is_finite_ = true;
};

template <class Real>
void allreduce_in(Route& route, Transfer& transfer, const Recipe& recipe, const Shapes& shapes) {
  const auto sum = [&](const std::vector<Row>& rows, const Recipe& how) {
    const Stream stream(rows, how);
    route.run(stream, {0, stream.count}, transfer.phases);
  };
  const std::vector<char*> residuals = transfer.residuals();
  std::vector<Matrix<Real>> matrices;
  std::vector<size_t> whole;
  std::vector<Row> first, second;
  for (size_t index = 0; index < transfer.rows.size(); ++index) {
    const Row& row = transfer.rows[index];
    if (row.type != recipe.type || row.bytes == 0) continue;
    if (shapes[index].empty()) {
      whole.push_back(index);
      first.push_back(row);
    } else {
      matrices.emplace_back(transfer, index, residuals[index], shapes[index][0], shapes[index][1]);
    }
  }
  Recipe of_factors = recipe;
  of_factors.type = of_factors.wire = kTypeOf<Real>;

  Stopwatch watch;
  for (Matrix<Real>& matrix : matrices) first.push_back(matrix.find_p());
  watch.lap(transfer.phases.pack);
  if (recipe.type != of_factors.type) sum(first, recipe);  // otherwise the whole ones go with the Ps
  sum(first, of_factors);

  watch = {};
  // From the last, which is still in the cache.
  for (auto matrix = matrices.rbegin(); matrix != matrices.rend(); ++matrix) second.push_back(matrix->find_q());
  watch.lap(transfer.phases.pack);
  sum(second, of_factors);

  watch = {};
  for (size_t index : whole) transfer.on_summed(index, {0, size_t(transfer.rows[index].bytes) / item_size(recipe.type)});
  for (Matrix<Real>& matrix : matrices) matrix.finish();
  watch.lap(transfer.phases.unpack);
}

}  // namespace

void allreduce(Route& route, Transfer& transfer, const Recipe& recipe, const Shapes& shapes) {
  if (recipe.type == DType::kFloat64) allreduce_in<double>(route, transfer, recipe, shapes);
  else allreduce_in<float>(route, transfer, recipe, shapes);
}

}  // namespace hvd::powersgd
