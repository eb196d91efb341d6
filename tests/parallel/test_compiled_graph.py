"""The reader of MindSpore's graph dumps, on a graph small enough to follow by hand."""

from dragon_ms.planning.compiled_graph import TensorType, read_graph

KIB = "<Tensor[Float32], (16, 16)>"
WIDE = "<Tensor[BFloat16], (16, 320)>"  # 10 KiB
# The forward pass keeps a wide tensor for its backward pass, and runs twice before either of those.
DUMP = f"""# IR entry: @step
%para1_ids: {KIB} : [32, 16]
%para2_encoder: <Ref[Tensor[Float32]], (16, 16), ref_key=encoder, is_parameter>  :  has_default

subgraph @▸forward(%para3_▸x) {{
  %0(wide) = PrimFunc_MatMul(%para3_▸x, Tensor(shape=[1, 2], dtype=Int32, value=
[[1 2]]), Bool(0)) {{instance name: multiply}}
      : ({KIB}, <Tensor[Int32], (1, 2), value=...>, <Bool, NoShape>) -> ({WIDE})
      # Fullname with scope: (Default/MatMul-op0)
  %1(closure) = Partial(@◂backward, %0)
      : (<Func, NoShape>, {WIDE}) -> (<Func, NoShape>)
  %2(both) = MakeTuple(%para3_▸x, %1)
      : ({KIB}, <Func, NoShape>) -> (<Tuple[Tensor[Float32],Func], TupleShape((16, 16), NoShape)>)
  Return(%2)
      : (<Tuple[Tensor[Float32],Func], TupleShape((16, 16), NoShape)>)
}}

subgraph @◂backward(%para4_kept) {{
  %0(view) = PrimFunc_Reshape(%para4_kept, (I64(16), I64(320)))
      : ({WIDE}, <Tuple[Int64*2], TupleShape(NoShape, NoShape)>) -> ({WIDE})
  %1(sum) = AllReduce(%0) primitive_attrs: {{group: "2-17", group_rank_ids: (4, 5)}}
      : ({WIDE}) -> (RESULT)
  Return(%1)
      : (RESULT)
}}

subgraph @step() {{
  %0(first) = call @▸forward(%para1_ids)
      : ({KIB}) -> (<Tuple[Tensor[Float32],Func], TupleShape((16, 16), NoShape)>)
  %1(second) = call @▸forward(%para2_encoder)
      : ({KIB}) -> (<Tuple[Tensor[Float32],Func], TupleShape((16, 16), NoShape)>)
  %2(back) = TupleGetItem(%0, I64(1))
      : (<Tuple[Tensor[Float32],Func], TupleShape((16, 16), NoShape)>, <Int64, NoShape>) -> (<Func, NoShape>)
  %3(gradient) = %2[@Partial(@◂backward)]()
      : () -> ({KIB})
  %4(back) = TupleGetItem(%1, I64(1))
      : (<Tuple[Tensor[Float32],Func], TupleShape((16, 16), NoShape)>, <Int64, NoShape>) -> (<Func, NoShape>)
  %5(gradient) = %4[@Partial(@◂backward)]()
      : () -> ({KIB})
  Return(%5)
      : ({KIB})
}}
"""


def test_calls_and_closures_are_followed_and_a_value_lives_until_its_last_use():
    graph = read_graph(DUMP.replace("RESULT", WIDE))
    assert graph.parameters == {"encoder": 1024}
    assert [operation.name for operation in graph.operations] == ["MatMul"] * 2 + ["Reshape", "AllReduce"] * 2
    assert graph.operations[-1].inputs == [TensorType("BFloat16", (16, 320))]
    assert graph.operations[-1].attributes == {"group": "2-17", "group_rank_ids": "(4, 5)"}
    assert graph.peak_bytes == (1 + 10 + 10 + 10) * 1024  # the input, both wide tensors, and the first gradient


def test_an_operation_that_frees_memory_is_taken_to_run_as_soon_as_it_can():
    assert read_graph(DUMP.replace("RESULT", KIB)).peak_bytes == (1 + 10 + 1) * 1024


def test_what_only_feeds_such_an_operation_runs_early_with_it():
    fed = DUMP.replace("RESULT", KIB).replace("PrimFunc_Reshape", "PrimFunc_Cast")
    assert read_graph(fed).peak_bytes == (1 + 10 + 10 + 1) * 1024  # one wide tensor and its cast at a time
    last_wide = max(buffer.last for buffer in read_graph(fed).buffers if buffer.bytes == 10 * 1024)
    assert last_wide < 2  # before the backward pass, which the dump begins with its third operation
