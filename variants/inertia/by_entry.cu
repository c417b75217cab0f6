// A block for each GROUP of worlds. First a thread for each dof puts its motion
// and momentum in shared memory, and then a thread for each entry multiplies
// two of those. `entries` has each one's row and column.
extern "C" __global__ void mass_entries(
    const ushort2 *__restrict__ entries, const int *__restrict__ actuators,
    const int *__restrict__ dof_bodyid, unsigned worlds,
    const float *__restrict__ dof_armature,
    const float *__restrict__ actuator_armature, const float *__restrict__ gear,
    unsigned dof_armatures, unsigned actuator_armatures, unsigned gears,
    const float2 *__restrict__ cdof, const float2 *__restrict__ crb,
    float *__restrict__ M) {
  __shared__ float2 motions[GROUP * DOFS][3], momenta[GROUP * DOFS][3];
  __shared__ float armatures[GROUP * DOFS];
  const unsigned first = blockIdx.x * GROUP, count = min(worlds - first, GROUP);

  for (unsigned n = threadIdx.x; n < count * DOFS; n += THREADS) {
    const unsigned world = first + n / DOFS, dof = n % DOFS;
    const float2 *motion = cdof + (1ull * first * DOFS + n) * 3,
                 *body = crb + (1ull * world * BODIES + dof_bodyid[dof]) * 5;
    const float3 turn = {motion[0].x, motion[0].y, motion[1].x},
                 slide = {motion[1].y, motion[2].x, motion[2].y};
    const float xx = body[0].x, yy = body[0].y, zz = body[1].x, xy = body[1].y,
                xz = body[2].x, yz = body[2].y;
    const float x = body[3].x, y = body[3].y, z = body[4].x,
                mass = body[4].y; // x, y and z are times the mass.
    for (int pair = 0; pair < 3; pair++)
      motions[n][pair] = motion[pair];
    momenta[n][0] = {
        xx * turn.x + xy * turn.y + xz * turn.z + y * slide.z - z * slide.y,
        xy * turn.x + yy * turn.y + yz * turn.z + z * slide.x - x * slide.z};
    momenta[n][1] = {xz * turn.x + yz * turn.y + zz * turn.z + x * slide.y -
                         y * slide.x,
                     mass * slide.x + turn.y * z - turn.z * y};
    momenta[n][2] = {mass * slide.y + turn.z * x - turn.x * z,
                     mass * slide.z + turn.x * y - turn.y * x};

    float armature = dof_armature[1ull * (world % dof_armatures) * DOFS + dof];
    for (int drive = 0; drive < DRIVES; drive++) {
      const int actuator = actuators[dof * DRIVES + drive];
      if (actuator < 0)
        break;
      const float ratio =
          gear[(1ull * (world % gears) * ACTUATORS + actuator) * 6];
      armature +=
          actuator_armature[1ull * (world % actuator_armatures) * ACTUATORS +
                            actuator] *
          ratio * ratio;
    }
    armatures[n] = armature;
  }
  __syncthreads();

#pragma unroll 4
  for (unsigned n = threadIdx.x; n < count * ENTRIES; n += THREADS) {
    const ushort2 entry = entries[n % ENTRIES];
    const unsigned row = n / ENTRIES * DOFS + entry.x,
                   column = n / ENTRIES * DOFS + entry.y;
    float sum = row == column ? armatures[row] : 0;
    for (int pair = 0; pair < 3; pair++)
      sum += momenta[row][pair].x * motions[column][pair].x +
             momenta[row][pair].y * motions[column][pair].y;
    M[1ull * first * ENTRIES + n] = sum;
  }
}
