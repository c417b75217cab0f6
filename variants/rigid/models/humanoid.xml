<!-- A figure of 16 bodies and 27 dofs. It starts upright, and collapses under random torques. -->
<mujoco model="humanoid">
  <option timestep="0.005"/>
  <default>
    <joint damping="1.5" stiffness="4" armature="0.02"/>
    <geom type="capsule" condim="1" density="950"/>
    <motor ctrlrange="-1 1" gear="45"/>
  </default>
  <worldbody>
    <geom name="ground" type="plane" size="0 0 1" condim="3"/>
    <body name="chest" pos="0 0 1.34">
      <freejoint/>
      <geom fromto="0 -.08 0 0 .08 0" size=".085"/>
      <body name="head" pos="0 0 .22"><geom type="sphere" size=".1"/></body>
      <body name="belly" pos="0 0 -.19">
        <joint name="twist" axis="0 0 1" pos="0 0 .08" range="-40 40"/>
        <joint name="bow" axis="0 1 0" pos="0 0 .08" range="-25 60"/>
        <geom fromto="0 -.05 0 0 .05 0" size=".075"/>
        <body name="hips" pos="0 0 -.17">
          <joint name="lean" axis="1 0 0" pos="0 0 .08" range="-30 30"/>
          <geom fromto="0 -.06 0 0 .06 0" size=".085"/>
          <body name="left_thigh" pos="0 .1 -.07">
            <joint name="left_spread" axis="1 0 0" range="-15 40"/>
            <joint name="left_turn" axis="0 0 1" range="-40 50"/>
            <joint name="left_lift" axis="0 -1 0" range="-20 120"/>
            <geom fromto="0 0 -.05 0 0 -.37" size=".06"/>
            <body name="left_calf" pos="0 0 -.43">
              <joint name="left_knee" axis="0 1 0" range="-1 150"/>
              <geom fromto="0 0 0 0 0 -.34" size=".047"/>
              <body name="left_foot" pos="0 0 -.42">
                <joint name="left_point" axis="0 1 0" range="-35 45"/>
                <joint name="left_roll" axis="1 0 0" range="-30 30"/>
                <geom fromto="-.05 .02 -.03 .15 .03 -.03" size=".025"/>
                <geom fromto="-.05 -.02 -.03 .15 -.03 -.03" size=".025"/>
              </body>
            </body>
          </body>
          <body name="right_thigh" pos="0 -.1 -.07">
            <joint name="right_spread" axis="-1 0 0" range="-15 40"/>
            <joint name="right_turn" axis="0 0 -1" range="-40 50"/>
            <joint name="right_lift" axis="0 -1 0" range="-20 120"/>
            <geom fromto="0 0 -.05 0 0 -.37" size=".06"/>
            <body name="right_calf" pos="0 0 -.43">
              <joint name="right_knee" axis="0 1 0" range="-1 150"/>
              <geom fromto="0 0 0 0 0 -.34" size=".047"/>
              <body name="right_foot" pos="0 0 -.42">
                <joint name="right_point" axis="0 1 0" range="-35 45"/>
                <joint name="right_roll" axis="-1 0 0" range="-30 30"/>
                <geom fromto="-.05 .02 -.03 .15 .03 -.03" size=".025"/>
                <geom fromto="-.05 -.02 -.03 .15 -.03 -.03" size=".025"/>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="left_arm" pos="0 .21 .04">
        <joint name="left_raise" axis="1 0 0" range="-10 130"/>
        <joint name="left_swing" axis="0 -1 0" range="-50 140"/>
        <geom fromto="0 0 0 0 .04 -.26" size=".04"/>
        <body name="left_forearm" pos="0 .045 -.29">
          <joint name="left_elbow" axis="0 -1 0" range="-2 140"/>
          <geom fromto="0 0 0 .03 0 -.22" size=".032"/>
          <body name="left_hand" pos=".04 0 -.28"><geom type="sphere" size=".042"/></body>
        </body>
      </body>
      <body name="right_arm" pos="0 -.21 .04">
        <joint name="right_raise" axis="-1 0 0" range="-10 130"/>
        <joint name="right_swing" axis="0 -1 0" range="-50 140"/>
        <geom fromto="0 0 0 0 -.04 -.26" size=".04"/>
        <body name="right_forearm" pos="0 -.045 -.29">
          <joint name="right_elbow" axis="0 -1 0" range="-2 140"/>
          <geom fromto="0 0 0 .03 0 -.22" size=".032"/>
          <body name="right_hand" pos=".04 0 -.28"><geom type="sphere" size=".042"/></body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="twist"/> <motor joint="bow"/> <motor joint="lean"/>
    <motor joint="left_spread"/> <motor joint="left_turn"/> <motor joint="left_lift" gear="100"/>
    <motor joint="left_knee" gear="90"/> <motor joint="left_point" gear="20"/> <motor joint="left_roll" gear="20"/>
    <motor joint="right_spread"/> <motor joint="right_turn"/> <motor joint="right_lift" gear="100"/>
    <motor joint="right_knee" gear="90"/> <motor joint="right_point" gear="20"/> <motor joint="right_roll" gear="20"/>
    <motor joint="left_raise" gear="25"/> <motor joint="left_swing" gear="25"/> <motor joint="left_elbow" gear="25"/>
    <motor joint="right_raise" gear="25"/> <motor joint="right_swing" gear="25"/> <motor joint="right_elbow" gear="25"/>
  </actuator>
</mujoco>
