"""Families, dtypes and files on the workers, against stock ComfyUI on the same models."""

import itertools

import pytest
from cases import DROP_IN_BASE, DROP_IN_FROM_IMAGES, DROP_IN_VARIANTS
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy]
PRODUCTS = {
    "int8_tensorwise": "int8_linear",
    "int8 with a LoRA": "int8_linear",
    "int8 sharded": "int8_linear",
    "float8_e4m3fn": "_scaled_mm",
    "fp8_e4m3fn_fast": "_scaled_mm",
    "fp8_e4m3fn": "addmm",
}
WHOLE = 0.2  # of a tiny model's linear work may stay whole, in its embedders and its head
OTHERS = [*itertools.product(DROP_IN_BASE, (1, 2)), *itertools.product(DROP_IN_VARIANTS, (1, 2, 3))]


def check_family(found, job, ranks, tolerance=1e-4):
    assert found["plain"] < tolerance
    assert found["lora"] < tolerance < 0.05 < found["lora_effect"]
    if job == "wan_causal":
        (note,) = found["notes"]
        assert "Causal Forcing" in note
    else:
        assert on_workers(found)
        assert on_workers(found["plain ran"])
        assert found["share"] <= WHOLE + (1 - WHOLE) / ranks


def check_products(found, product, tolerance=1e-4):
    assert on_workers(found)
    assert found["ranks"] == [found["stock"]] * 2
    assert found["difference"] < tolerance
    assert product is None or sum(count for name, count in found["stock"].items() if product in name) >= 18


@pytest.mark.parametrize("job", DROP_IN_BASE)
def test_a_family_matches_stock_with_and_without_a_lora(each_mode, job):
    check_family(each_mode(f"family {job} 3"), job, 3)


@pytest.mark.long
@pytest.mark.parametrize(("job", "ranks"), OTHERS)
def test_so_do_its_variants_and_fewer_ranks(long_results, job, ranks):
    check_family(long_results(f"family {job} {ranks}"), job, ranks)


@pytest.mark.parametrize("job", DROP_IN_FROM_IMAGES)
def test_image_to_image_matches_stock(results, job):
    found = results(f"image to image {job} 2")
    assert on_workers(found)
    assert found["difference"] < 1e-4 < 0.05 < found["effect"]


@pytest.mark.long
def test_compiled_blocks_match_stock(long_results):
    for name, found in long_results.all("compiled", 3).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert (found["shortcuts"] > 0) == (name != "with a patch"), name


@pytest.mark.parametrize("job", ["flux", "flux2", "qwen", "z_image", "wan", "krea2", "hunyuan_video15", "chroma"])
def test_the_blocks_of_most_families_take_the_shortcut(each_mode, job):
    assert each_mode(f"family {job} 3")["shortcuts"] > 0


@pytest.mark.long
def test_no_stale_graph_is_replayed_and_each_block_traces_whole(long_results):
    runs = long_results("odd cards with graphs")
    for name, found in runs.items():
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert len(found["traces"]) <= {"again": 0, "layout": 0, "flux": 2, "z_image": 3}.get(name, 1), name
        for operations in found["traces"]:
            assert "lockstep.comfyui_attention.default" in operations, name
            assert not {"item", "tolist", "cpu", "nonzero"} & set(operations), name
    assert all(runs[name]["traces"] for name in runs.keys() - {"again", "layout"})


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_16_bits_match_stock_in_the_same_dtype(each_mode, dtype, tolerance):
    for name, found in each_mode.all(dtype, 5).items():
        assert found["dtype"] == f"torch.{dtype}", name
        assert found["difference"] < 2 * tolerance, name
        assert on_workers(found), name
        assert name == "ltx2" or found["shortcuts"] > 0, name


def test_the_step_cache_skips_only_below_its_threshold(each_mode):
    (exact, none), (lossy, most) = each_mode("step cache").values()
    assert exact < 1e-4 < lossy < 0.5
    assert (none, most) == (0, 7)


@pytest.mark.parametrize("form", PRODUCTS)
def test_each_rank_calls_the_products_that_stock_does(each_mode, form):
    check_products(each_mode(f"products {form}"), PRODUCTS[form])


def test_a_gguf_file_stays_packed_and_takes_loras(each_mode):
    for found in each_mode.all("gguf", 2).values():
        assert max(found["plain"], found["lora"]) < 5e-3, "its values pass through fp16"
        assert found["size"] < 0.4
        assert on_workers(found)
        assert found["shortcuts"] > 0


def test_an_all_in_one_file(each_mode):
    assert each_mode("checkpoint")["difference"] < 1e-4
    assert on_workers(each_mode("checkpoint"))


def test_an_odd_file_gives_what_stock_gives_and_keeps_the_pool(results):
    """But where stock passes on the reader's own error, our loader names the file."""
    for name, found in results.all("odd file", 3).items():
        stock, ours = found["outcomes"]
        if name == "not_a_model":
            assert ours == stock
        else:
            assert stock.startswith("SafetensorError"), name
            assert (
                ours
                == f"InputError: {name}.safetensors is truncated or damaged, or is no model file. Download it again."
            )
        assert found["warm"], name


def test_a_file_replaced_on_disk_never_gives_other_weights(each_mode):
    found = each_mode("replaced on disk")
    assert max(case["difference"] for case in found.values()) < 1e-4
    assert all(map(on_workers, found.values()))


def test_comfyui_never_imports_diffusers_for_safetensors(results):
    results("checkpoint")
    assert on_workers(results("without diffusers"))
    assert results("without diffusers")["imported with the pack"] is False
