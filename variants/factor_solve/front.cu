// M = L' D L, for a tree of DOFS dofs with the given DEPTHS. A dof's row of M
// has a column for each ancestor, so a column is known by its depth, and the
// LANES lanes of a tree take the columns in turn.
//
// Going from the last dof to the first, each dof comes straight after its
// descendants. So all that is pending belongs to the ancestors of the dof in
// hand, one at each depth: that is the front. Every index is known to the
// compiler.
constexpr int SLOTS = (LEVELS + LANES - 1) / LANES,
              SHARE = (DOFS + LANES - 1) / LANES;

// Element n of a vector that is dealt out over a tree's lanes.
template <int N> __device__ float element(const float (&vector)[N], int n) {
  return __shfl_sync(0xffffffff, vector[n / LANES], n % LANES, LANES);
}

// `starts` has each tree's first dof, and its first entry in M.
extern "C" __global__ void solve_trees(const int2 *__restrict__ starts,
                                       unsigned worlds, unsigned entries,
                                       unsigned nv, const float *__restrict__ M,
                                       const float *y, float *x) {
  constexpr int depths[] = {DEPTHS};
  const unsigned mine = (blockIdx.x * blockDim.x + threadIdx.x) / LANES,
                 world = min(mine, worlds - 1);
  const int lane = threadIdx.x % LANES;
  const int2 start = starts[blockIdx.y];
  M += 1ull * world * entries + start.y + lane;
  const size_t first = 1ull * world * nv + start.x + lane;

  float rows[DOFS][SLOTS], values[SHARE];
#pragma unroll
  for (int dof = 0; dof < DOFS; dof++) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++)
      rows[dof][slot] =
          slot * LANES + lane <= depths[dof] ? M[slot * LANES] : 0;
    M += depths[dof] + 1;
  }
#pragma unroll
  for (int n = 0; n < SHARE; n++)
    values[n] =
        mine < worlds && n * LANES + lane < DOFS ? y[first + n * LANES] : 0;

  // Leaves first. A row ends as its entries of L, with its element of D^-1
  // L'^-1 y in place of the diagonal.
  float front[LEVELS][SLOTS] = {}, pending[SLOTS] = {};
#pragma unroll
  for (int dof = DOFS - 1; dof >= 0; dof--) {
    const int depth = depths[dof];
    float row[SLOTS];
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++)
      row[slot] = rows[dof][slot] + front[depth][slot], front[depth][slot] = 0;
    const float inverse = __fdividef(1, element(row, depth)),
                force = element(values, dof) + element(pending, depth);
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      const bool is_ancestor = slot * LANES + lane < depth;
      rows[dof][slot] = (is_ancestor ? row[slot] : force) * inverse;
      pending[slot] = is_ancestor ? pending[slot] - rows[dof][slot] * force : 0;
    }
#pragma unroll
    for (int above = 0; above < LEVELS; above++) {
      if (above >= depth)
        continue;
      const float ratio = element(rows[dof], above);
#pragma unroll
      for (int slot = 0; slot < SLOTS; slot++)
        if (slot * LANES <= above)
          front[above][slot] -= ratio * row[slot];
    }
  }

  // Root first. `path` holds the solution for the ancestors.
  float path[SLOTS] = {};
#pragma unroll
  for (int dof = 0; dof < DOFS; dof++) {
    const int depth = depths[dof];
    float sum = 0;
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      const int column = slot * LANES + lane;
      if (slot * LANES > depth)
        continue;
      sum += column < depth    ? -rows[dof][slot] * path[slot]
             : column == depth ? rows[dof][slot]
                               : 0;
    }
#pragma unroll
    for (int apart = LANES / 2; apart; apart /= 2)
      sum += __shfl_xor_sync(0xffffffff, sum, apart);
    if (lane == depth % LANES)
      path[depth / LANES] = sum;
    if (lane == dof % LANES)
      values[dof / LANES] = sum;
  }
#pragma unroll
  for (int n = 0; n < SHARE; n++)
    if (mine < worlds && n * LANES + lane < DOFS)
      x[first + n * LANES] = values[n];
}
