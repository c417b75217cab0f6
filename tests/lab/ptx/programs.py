"""Random PTX programs with divergent branches, loops, memory and collectives, and no races."""

import hashlib
import itertools

import numpy as np
from hypothesis import strategies as st

from tests.lab.ptx.harness import execute

BLOCKS, THREADS, REGISTERS = 2, 80, 4
# A letter stands for a register of that class, and n for a small number.
CLASSES = {"r": "b32", "d": "b64", "h": "b16", "f": "f32", "g": "f64", "p": "pred"}
WIDTHS, FLOATS = (("h", 16), ("r", 32), ("d", 64)), (("f", 32), ("g", 64))
FORMS = [
    *(f"{op}.{sign}{bits} {c},{c},{c}" for op in ("add", "sub", "mul.lo", "mul.hi", "min", "max", "div", "rem")
      for sign in "su" for c, bits in WIDTHS),
    *(f"{op}.b{bits} {c},{c},{c}" for op in ("and", "or", "xor") for c, bits in WIDTHS),
    *(f"{op}{bits} {c},{c},{n}" for op in ("shl.b", "shr.u", "shr.s") for n in "nr"
      for c, bits in WIDTHS),
    *(f"{op}{bits} {c},{c}" for op in ("not.b", "neg.s", "abs.s", "cnot.b") for c, bits in WIDTHS),
    *(f"{op}{bits} r,{c}" for op in ("popc.b", "clz.b", "bfind.s", "bfind.shiftamt.u") for c, bits in WIDTHS[1:]),
    "mad.lo.s32 r,r,r,r", "mad.hi.u32 r,r,r,r", "mad.wide.s32 d,r,r,d", "mul.wide.u16 r,h,h", "mul.wide.s16 r,h,h",
    "mul24.lo.s32 r,r,r", "mul24.hi.u32 r,r,r",
    "sad.s32 r,r,r,r", "brev.b32 r,r", "bfe.s32 r,r,n,n", "bfe.u64 d,d,n,n",
    "bfi.b32 r,r,r,n,n", "prmt.b32 r,r,r,r", "lop3.b32 r,r,r,r,n", "shf.l.wrap.b32 r,r,r,r", "shf.r.clamp.b32 r,r,r,n",
    "add.cc.u32 r,r,r; addc.u32 r,r,r", "sub.cc.u32 r,r,r; subc.cc.u32 r,r,r; madc.hi.u32 r,r,r,r",
    "mov.b64 d,{r,r}", "mov.b32 r,{h,h}", "mov.b64 d,{h,h,h,h}", "mov.b32 f,r", "mov.b32 r,f", "mov.b64 d,g",
    "selp.b32 r,r,r,p", "selp.f64 g,g,g,p", "and.pred p,p,p", "xor.pred p,p,p", "not.pred p,p",
    "mov.u32 r,%lanemask_le",
    *(f"setp.{test}.{kind} p,{c},{c}" for test in ("eq", "ne", "lt", "ge")
      for c, kind in (("h", "s16"), ("r", "u32"), ("d", "s64"), ("f", "f32"), ("g", "f64"))),
    *(f"setp.{test}.f32 p,f,f" for test in ("ltu", "geu", "equ", "neu", "nan")), "setp.gt.or.s32 p,r,r,!p",
    "set.le.u32.f32 r,f,f", "testp.finite.f32 p,f", "testp.subnormal.f64 p,g",
    *(f"{op}.{mode}.f{bits} {c},{c},{c}" for op in ("add", "sub", "mul") for mode in ("rn", "rz", "rm", "rp")
      for c, bits in FLOATS if (mode, bits) != ("rm", 64)),  # There, the first release gave 0 - 0 the wrong sign.
    *(f"fma.{mode}.f{bits} {c},{c},{c},{c}" for mode in ("rn", "rz", "rp") for c, bits in FLOATS),
    *(f"{op}.f{bits} {c},{c},{c}" for op in ("div.rn", "min", "max", "copysign") for c, bits in FLOATS),
    *(f"{op}.f{bits} {c},{c}" for op in ("sqrt.rn", "rcp.rn", "neg", "abs") for c, bits in FLOATS),
    *(f"{op}.f32 f,f" for op in ("ex2.approx.ftz", "lg2.approx", "sin.approx", "rsqrt.approx", "tanh.approx")),
    "sqrt.rz.f32 f,f",
    "div.rp.f32 f,f,f", "div.full.f32 f,f,f", "add.ftz.sat.f32 f,f,f", "max.NaN.f32 f,f,f", "rcp.approx.ftz.f64 g,g",
    *(f"cvt.{mode}.f32.{kind} f,{c}" for mode in ("rn", "rz", "rm", "rp")
      for c, kind in (("h", "s16"), ("r", "u32"), ("r", "s32"), ("d", "u64"), ("g", "f64"))),
    *(f"cvt.{mode}.{kind}.{source}" for mode in ("rzi", "rni", "rmi") for kind, source in
      (("s32", "f32 r,f"), ("u32", "f64 r,g"), ("s64", "f32 d,f"), ("u64", "f64 d,g"),
       ("u16", "f32 h,f"), ("f32", "f32 f,f"))),
    "cvt.f64.f32 g,f", "cvt.rn.f64.s64 g,d", "cvt.s64.s16 d,h", "cvt.u64.u32 d,r", "cvt.u32.u64 r,d", "cvt.s32.s8 r,r",
    "cvt.sat.s16.s32 h,r", "cvt.sat.u32.s64 r,d", "cvt.u16.u32 h,r", "cvt.f32.f16 f,h",
    *(f"{op} %half,{sources}; cvt.f32.f16 f,%half" for op, sources in (("cvt.rn.f16.f32", "f"), ("cvt.rz.f16.f32", "f"),
      ("cvt.rn.f16.f64", "g"), ("add.f16", "h,h"), ("mul.f16", "h,h"), ("fma.rn.f16", "h,h,h"))),
    "and.b32 %x,r,252; cvt.u64.u32 %a,%x; add.u64 %a,%a,%table; ld.global.u32 r,[%a]",
    "and.b32 %x,r,1023; cvt.u64.u32 %a,%x; add.u64 %a,%a,%table; ld.s8 r,[%a]",
    "and.b32 %x,r,2032; cvt.u64.u32 %a,%x; add.u64 %a,%a,%table; ld.global.v2.u64 {%d0,%d2},[%a]",
    "st.global.u32 [%out+96],r", "st.local.u32 [frame+4],r; ld.local.u16 h,[frame+6]",
    "and.b32 %x,r,60; cvt.u64.u32 %a,%x; add.u64 %a,%a,%sums; red.global.add.u32 [%a],r",
    "activemask.b32 r",
]  # fmt: skip
TOGETHER = [
    "shfl.sync.bfly.b32 r,r,7,31,-1", "shfl.sync.up.b32 r|p,r,3,0,-1", "shfl.sync.idx.b32 r,r,r,4127,-1",
    "vote.sync.ballot.b32 r,p,-1", "vote.sync.uni.pred p,p,-1", "match.any.sync.b32 r,r,-1",
    "redux.sync.max.s32 r,r,-1",
    "bar.red.popc.u32 r,0,!p", "bar.warp.sync -1",
    "st.shared.u32 [%own],r; bar.sync 0; ld.shared.u32 r,[%other]; bar.sync 0",
]  # fmt: skip


@st.composite
def instruction(draw, forms):
    def filled(token):
        if token in CLASSES:
            return f"%{token}{draw(st.integers(0, REGISTERS - 1))}"
        return str(draw(st.integers(0, 70))) if token == "n" else token

    lines = []
    for line in draw(st.sampled_from(forms)).split("; "):
        opcode, operands = line.split(" ")
        tokens = ["".join(group) for _, group in itertools.groupby(operands, lambda c: c.isalnum() or c in "%_")]
        lines.append(f"{opcode} {''.join(map(filled, tokens))};")
        result = lines[-1].split()[1].partition(",")[0]
        if result[:2] in ("%f", "%g"):  # Which NaN comes out is left open.
            kind = CLASSES[result[1]]
            lines.append(f"setp.nan.{kind} %q,{result},{result}; selp.{kind} {result},1.5,{result},%q;")
    return " ".join(lines)


@st.composite
def statements(draw, depth, labels):
    lines = []
    for _ in range(draw(st.integers(3, 12))):
        kinds = ["plain"] * 8 + ["guarded"] + ["if", "loop"] * (depth < 2) + ["together"] * 2 * (depth == 0)
        kind, test, label = draw(st.sampled_from(kinds)), f"%p{draw(st.integers(0, REGISTERS - 1))}", next(labels)
        if kind in ("plain", "together"):
            lines.append(draw(instruction(FORMS if kind == "plain" else TOGETHER)))
        elif kind == "guarded":
            lines.append(f"@!{test} {draw(instruction([form for form in FORMS if ';' not in form]))}")
        elif kind == "if":
            first, second = (draw(statements(depth + 1, labels)) for _ in range(2))
            lines.append(f"@{test} bra else{label}; {first} bra end{label}; else{label}: {second} end{label}:")
        else:
            count, body = f"%count{depth}", draw(statements(depth + 1, labels))
            leave = f"@{test} bra end{label};" if draw(st.booleans()) else ""
            lines.append(f"and.b32 {count},%r0,3; again{label}: {body} {leave} sub.s32 {count},{count},1;")
            lines.append(f"setp.ge.s32 %q,{count},0; @%q bra again{label}; end{label}:")
    return "\n".join(lines)


def bodies():
    return st.builds(itertools.count).flatmap(lambda labels: statements(0, labels))


def kernel(body):
    """Registers start from the table and end in the thread's row of `out`."""
    declared = " ".join(f".reg .{kind} %{letter}<{REGISTERS}>;" for letter, kind in CLASSES.items())
    loads, stores = [], []
    for n in range(REGISTERS):
        loads += [f"ld.global.b32 %r{n},[%a+{4 * n}]; ld.global.b64 %d{n},[%a+{8 * n}];"]
        loads += [f"ld.global.b16 %h{n},[%a+{2 * n}]; setp.lt.s32 %p{n},%r{n},0;"]
        loads += [f"ld.global.f32 %f{n},[%a+{4096 + 4 * n}]; ld.global.f64 %g{n},[%a+{8192 + 8 * n}];"]
        stores += [f"st.global.b32 [%out+{4 * n}],%r{n}; st.global.b64 [%out+{16 + 8 * n}],%d{n};"]
        stores += [f"st.global.f32 [%out+{48 + 4 * n}],%f{n}; st.global.f64 [%out+{64 + 8 * n}],%g{n};"]
        stores += [f"st.global.b16 [%out+{104 + 2 * n}],%h{n}; @%p{n} st.global.b8 [%out+{112 + n}],1;"]
    return f""".visible .entry k(.param .u64 table, .param .u64 out, .param .u64 sums) {{
    {declared} .reg .b32 %t, %x, %own, %other, %count<3>; .reg .b64 %a, %table, %out, %sums; .reg .pred %q;
    .reg .b16 %half; .local .align 4 .b8 frame[8]; .shared .align 4 .b8 row[{4 * THREADS}];
    ld.param.u64 %table,[table]; ld.param.u64 %out,[out]; ld.param.u64 %sums,[sums];
    mov.u32 %t,%tid.x; mov.u32 %x,row; mad.lo.u32 %own,%t,4,%x; mad.lo.s32 %other,%t,-4,%x;
    add.u32 %other,%other,{4 * THREADS - 4}; mov.u32 %x,%ctaid.x; mad.lo.u32 %t,%x,{THREADS},%t;
    mad.wide.u32 %out,%t,128,%out; mad.wide.u32 %a,%t,24,%table;
    {" ".join(loads)}
    {body}
    {" ".join(stores)} ret; }}"""


def table():
    random = np.random.RandomState(0)
    edges = np.array([0, 1, 2, 31, 32, 2**31, 2**31 - 1, 2**32 - 1, 2**16 - 1, 2**15], np.uint32)
    whole = np.where(random.rand(1024) < 0.4, random.choice(edges, 1024), random.randint(0, 2**32, 1024, np.uint32))
    floats = [
        np.where(random.rand(count) < 0.25, random.choice(special, count), random.randn(count) * 50).astype(kind)
        for kind, count, special in (
            (np.float32, 1024, [0.0, -0.0, 1e-40, np.inf, 3e38, 2.5, 2.0**31]),
            (np.float64, 512, [0.0, -0.0, 1e-310, -np.inf, 1e300, 2.5, 2.0**63]),
        )
    ]
    return np.concatenate([whole, *(each.view(np.uint32) for each in floats)])


def outcome(body, counted=None):
    """A hash of the bits that a program leaves, and its counts at both widths. `counted` stands in for `execute`."""
    found = {}
    for wave in (32, 64):
        arrays = table(), np.zeros((BLOCKS * THREADS, 32), np.uint32), np.zeros(16, np.uint32)
        counts = (counted or execute)(kernel(body), *arrays, blocks=BLOCKS, threads=THREADS, wave=wave)
        found[str(wave)] = [getattr(counts, name) for name in counts.__struct_fields__[:15]]
        found["bits"] = hashlib.sha256(b"".join(array.tobytes() for array in arrays[1:])).hexdigest()[:12]
    return found
