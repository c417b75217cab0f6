<!-- Three figures in a ring, close enough to fall onto each other, so that some rows join two trees. -->
<mujoco model="three_humanoids">
  <option timestep="0.005"/>
  <asset>
    <model name="figure" file="humanoid.xml"/>
  </asset>
  <worldbody>
    <geom name="ground" type="plane" size="0 0 1" condim="3"/>
    <replicate count="3" euler="0 0 120">
      <frame pos="-0.75 0 0">
        <attach model="figure" body="chest" prefix="figure_"/>
      </frame>
    </replicate>
  </worldbody>
</mujoco>
