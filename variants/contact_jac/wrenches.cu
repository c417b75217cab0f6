// A warp for each world. An entry of J is a dof's motion times the row's wrench
// about the centre of the dof's tree. Rows gather in shared memory, so that
// they leave in whole sectors.
constexpr int QUADS = WIDTH / 4,
              PITCH =
                  QUADS | 1; // An odd pitch keeps the rows in different banks.

struct __align__(16) Geom {
  unsigned long long dofs; // A bit for each dof that moves it.
  int root;
};

__device__ float dot(float3 a, float x, float y, float z) {
  return a.x * x + a.y * y + a.z * z;
}

// The torque about `centre`, of a torque and a force at `at`.
__device__ float3 about(float3 centre, float3 at, float3 torque, float3 force) {
  const float x = at.x - centre.x, y = at.y - centre.y, z = at.z - centre.z;
  return {torque.x + y * force.z - z * force.y,
          torque.y + z * force.x - x * force.z,
          torque.z + x * force.y - y * force.x};
}

extern "C" __global__ void
contact_rows(const Geom *__restrict__ geoms, unsigned worlds,
             const int *__restrict__ ne, const int *__restrict__ nf,
             const int *__restrict__ nl, const int *__restrict__ nefc,
             const int *__restrict__ efc_id, const float *__restrict__ qvel,
             const float3 *__restrict__ com, const float2 *__restrict__ cdof,
             const int *__restrict__ first_row, const int *__restrict__ condim,
             const int2 *__restrict__ geom, const float3 *__restrict__ pos,
             const float3 *__restrict__ frame,
             const float *__restrict__ friction, float4 *__restrict__ J,
             float *__restrict__ Jqvel) {
  __shared__ float4 all_motions[WARPS][DOFS][2], all_rows[WARPS][32 * PITCH];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const size_t world = blockIdx.x * WARPS + warp;
  if (world >= worlds)
    return;
  const int begin = ne[world] + nf[world] + nl[world],
            end = min(nefc[world], NJMAX);
  if (begin >= end)
    return;
  auto &motions = all_motions[warp]; // Angular, linear, and the dof's speed.
  auto &rows = all_rows[warp];
  for (int dof = lane; dof < DOFS; dof += 32) {
    const float2 *motion = cdof + (world * DOFS + dof) * 3;
    motions[dof][0] = {motion[0].x, motion[0].y, motion[1].x, motion[1].y};
    motions[dof][1] = {motion[2].x, motion[2].y, qvel[world * DOFS + dof], 0};
  }

  for (int first = begin; first < end; first += 32) {
    const int row = first + lane,
              contact = row < end ? efc_id[world * NJMAX + row] : -1;
    float3 force = {}, on_one = {}, on_two = {};
    unsigned long long of_one = 0,
                       of_two = 0; // A dof that moves both geoms opens nothing.
    if (contact >= 0) {
      const Geom one = geoms[geom[contact].x], two = geoms[geom[contact].y];
      const bool has_edges = condim[contact] > 1;
      const int edge =
                    has_edges ? row - first_row[1ull * contact * ADDRESSES] : 0,
                axis = 1 + edge / 2;
      const float slope =
          has_edges ? friction[5ull * contact + axis - 1] * (edge % 2 ? -1 : 1)
                    : 0;
      const float3 normal = frame[3ull * contact],
                   along = frame[3ull * contact + axis % 3];
      const float slide = axis < 3 ? slope : 0, turn = slope - slide;
      const float3 torque = {turn * along.x, turn * along.y, turn * along.z};
      force = {normal.x + slide * along.x, normal.y + slide * along.y,
               normal.z + slide * along.z};
      on_one =
          about(com[world * BODIES + one.root], pos[contact], torque, force);
      on_two =
          about(com[world * BODIES + two.root], pos[contact], torque, force);
      of_one = one.dofs & ~two.dofs, of_two = two.dofs & ~one.dofs;
    }
    __syncwarp();
    float speed = 0;
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
      float entries[4] = {};
#pragma unroll
      for (int dof = 4 * quad; dof < min(4 * quad + 4, DOFS); dof++) {
        const float4 a = motions[dof][0], b = motions[dof][1];
        const float sliding = dot(force, a.w, b.x, b.y);
        if (of_one >> dof & 1)
          entries[dof % 4] = -(sliding + dot(on_one, a.x, a.y, a.z));
        if (of_two >> dof & 1)
          entries[dof % 4] = sliding + dot(on_two, a.x, a.y, a.z);
        speed += entries[dof % 4] * b.z;
      }
      rows[lane * PITCH + quad] = {entries[0], entries[1], entries[2],
                                   entries[3]};
    }
    if (contact >= 0)
      Jqvel[world * NJMAX + row] = speed;
    __syncwarp();
    for (int n = lane; n < min(end - first, 32) * QUADS; n += 32)
      J[(world * ROWS + first) * QUADS + n] =
          rows[n / QUADS * PITCH + n % QUADS];
  }
}
