// The sum over a block's threads, in a fixed order. Only the last thread may use it.
template <int kUse>
__device__ inline double block_sum(double value) {
  __shared__ double of_warps[32];
  for (int distance = 16; distance; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  double total = 0;
  for (int warp = 0; threadIdx.x == blockDim.x - 1 && warp < blockDim.x / 32; ++warp) total += of_warps[warp];
  return total;
}
