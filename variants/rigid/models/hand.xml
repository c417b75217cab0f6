<!-- Four fingers of four joints, with friction loss, around a jointless palm. They cage a free block. -->
<mujoco model="hand">
  <compiler angle="radian"/>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <joint axis="0 -1 0" range="-0.3 1.3" damping="0.08" armature="0.001" frictionloss="0.015"/>
    <geom type="capsule" size=".011" contype="0" density="900"/>
    <position kp="1.5"/>
  </default>
  <worldbody>
    <geom name="table" type="plane" size="0 0 1" pos="0 0 -.2"/>
    <body name="palm">
      <geom type="box" size=".055 .055 .01" pos="0 0 -.01"/>
      <replicate count="4" euler="0 0 1.5708">
        <body name="knuckle" pos=".06 0 0">
          <joint name="fan" axis="0 0 1" range="-0.3 0.3"/>
          <geom type="sphere" size=".012"/>
          <body name="base">
            <joint name="grip" range="0.3 1.9"/>
            <geom fromto="0 0 0 .045 0 0"/>
            <body name="middle" pos=".045 0 0">
              <joint name="curl"/>
              <geom fromto="0 0 0 .035 0 0"/>
              <body name="tip" pos=".035 0 0">
                <joint name="pinch"/>
                <geom fromto="0 0 0 .028 0 0"/>
              </body>
            </body>
          </body>
        </body>
      </replicate>
    </body>
    <body name="block" pos="0 0 .034">
      <freejoint/>
      <geom type="box" size=".033 .033 .033" contype="1" density="400"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="fan" ctrlrange="-0.3 0.3"/>
    <position joint="grip" ctrlrange="0.9 1.9"/>
    <position joint="curl" ctrlrange="0.3 1.3"/>
    <position joint="pinch" ctrlrange="0.2 1.3"/>
  </actuator>
</mujoco>
