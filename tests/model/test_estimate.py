from tests.cli.commands import complaint, output


def mebibytes(*arguments):
    rows = [line.rsplit(maxsplit=2) for line in output("cal-model-mem", *arguments).splitlines()]
    return {name: int(size.replace(",", "")) for name, size, _ in rows}


def test_a_models_own_files_give_its_weights_and_kv_cache(smol_folder):
    found = mebibytes("-n", smol_folder, "-c", 8192, "--kv-cache-dtype", 32)
    assert found["Weights"] == round(134_515_008 * 2 / 2**20)
    assert found["KV cache"] == 30 * 2 * 3 * 64 * 4 * 8192 / 2**20  # 30 layers, 3 heads of 64
    assert found["Total"] > found["Weights"] + found["KV cache"]
    assert "context is 8192" in complaint("cal-model-mem", smol_folder, "-c", 8193)


def test_a_size_alone_is_estimated_as_a_llama():
    found = mebibytes("-s", 8, "-f", "gptq", "-q", "Int4", "-c", 8192)
    assert found["KV cache"] == 1024  # Llama 3 8B takes 128 KiB for a token
    assert 8e9 * 4 / 8 < found["Weights"] * 2**20 < 8e9 * 5 / 8
