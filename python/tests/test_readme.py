import os
import re
import subprocess
import sys
from pathlib import Path

import ranks
import torch
import transformers


def test_the_first_program_prints_transformers_own_text(tmp_path):
    program = re.search(r"```python\n(.*?)```", Path(os.environ["COC_README"]).read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(program)
    printed = ranks.torchrun(tmp_path / "example.py", 2)

    name = re.search(r'name = "(.*)"', program)[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The three laws of motion are", return_tensors="pt")
    assert printed == tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]) + "\n"


def test_load_needs_no_other_import():
    program = "import coc_ops.torch; coc_ops.torch.load('no such folder')"
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False, timeout=300
    )
    assert "is neither a folder nor the name of a model" in ran.stderr
