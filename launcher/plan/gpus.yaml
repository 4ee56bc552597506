# The GPU catalogue. docs/planner.md explains the fields, and how to add a card or change a price.
#
# TFLOP/s are dense. `source` credits a card's figures, except those listed under `assumed`, which
# have no source. `quotes` are each provider's cheapest listing in US dollars per GPU-hour, from
# toolshedlabs-hash/gpu-price-feed@0b1a33e:data/history/v2/2026-11.jsonl.

# What a card inherits. The shares of peak that large matrix products and attention sustain are
# fitted to published runs for ampere and hopper (benchmarks/planner_published.py --fit), and are
# estimates for the rest. The network is what such nodes usually come with, per GPU.
families:
  volta: {matmul_share: 0.72, attention_share: 0.25, network_gbit_s: 12.5, fp32_share: 0.125}
  turing: {matmul_share: 0.45, attention_share: 0.18, network_gbit_s: 12.5, fp32_share: 0.125}
  ampere: {matmul_share: 0.82, attention_share: 0.33, network_gbit_s: 200, fp32_share: 0.0625}
  ampere-pcie: {matmul_share: 0.75, attention_share: 0.5, network_gbit_s: 12.5, fp32_share: 0.25}
  ada: {matmul_share: 0.6, attention_share: 0.4, network_gbit_s: 25, fp32_share: 0.25}
  # Their quoted peak is already halved by fp32 accumulation, so products come close to it.
  geforce: {matmul_share: 0.95, attention_share: 0.75, network_gbit_s: 3, fp32_share: 0.5}
  hopper: {matmul_share: 0.68, attention_share: 0.18, network_gbit_s: 400, fp32_share: 0.0625}
  blackwell: {matmul_share: 0.6, attention_share: 0.16, network_gbit_s: 400, fp32_share: 0.033}
  blackwell-pcie: {matmul_share: 0.78, attention_share: 0.5, network_gbit_s: 50, fp32_share: 0.25}
  cdna: {matmul_share: 0.45, attention_share: 0.15, network_gbit_s: 400, fp32_share: 0.125}

gpus:
  V100-SXM2-16GB:
    family: volta
    memory_mib: 16384
    fp16_tflops: 125
    memory_gb_s: 900
    link_gb_s: 150
    power_w: 300
    quotes: {runpod: 0.23}
    price_date: "2026-11-01"
    source: "cli99/llm-analysis@d841e40:llm_analysis/gpu_configs; voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  V100-SXM2-32GB:
    family: volta
    memory_mib: 32768
    fp16_tflops: 125
    memory_gb_s: 900
    link_gb_s: 150
    power_w: 300
    quotes: {vastai: 0.0689}
    price_date: "2026-11-01"
    source: "cli99/llm-analysis@d841e40:llm_analysis/gpu_configs; voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  T4:
    family: turing
    memory_mib: 15360
    fp16_tflops: 64.8
    memory_gb_s: 320
    link_gb_s: 16
    power_w: 70
    assumed: [link_gb_s]
    quotes: {vastai: 0.1496}
    price_date: "2026-11-01"
    source: "voidful/gpu-info-api@03a6b34:gpu.json; memory: public nvidia-smi listings"
  L4:
    family: ada
    memory_mib: 23034
    bf16_tflops: 121
    fp16_tflops: 121
    fp8_tflops: 242
    memory_gb_s: 300
    link_gb_s: 31
    power_w: 72
    assumed: [link_gb_s]
    quotes: {runpod: 0.59, vastai: 0.4993}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; memory: public nvidia-smi listings"
  A10G:
    family: ampere-pcie
    memory_mib: 23028
    bf16_tflops: 70
    fp16_tflops: 70
    memory_gb_s: 600
    link_gb_s: 32
    power_w: 300
    assumed: [bf16_tflops, power_w]
    source: "cli99/llm-analysis@d841e40:llm_analysis/gpu_configs; memory: public nvidia-smi listings"
  L40S:
    family: ada
    memory_mib: 46068
    bf16_tflops: 362
    fp16_tflops: 362
    fp8_tflops: 733
    memory_gb_s: 864
    link_gb_s: 31
    power_w: 350
    assumed: [link_gb_s]
    quotes: {datacrunch: 1.901, digitalocean: 1.57, runpod: 0.79, vastai: 0.6015}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); lijun99/GPU-Resources:NVIDIA_GPU_SM.md (bandwidth); memory: public nvidia-smi listings"
  RTX-3090:
    family: geforce
    memory_mib: 24576
    bf16_tflops: 71
    fp16_tflops: 71
    memory_gb_s: 935.8
    link_gb_s: 31
    power_w: 350
    quotes: {runpod: 0.22, vastai: 0.1563}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  RTX-4070:
    family: geforce
    memory_mib: 12282
    bf16_tflops: 58.3
    fp16_tflops: 58.3
    fp8_tflops: 116.6
    memory_gb_s: 504
    link_gb_s: 31
    power_w: 200
    quotes: {vastai: 0.117}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  RTX-4090:
    family: geforce
    memory_mib: 24564
    bf16_tflops: 165.2
    fp16_tflops: 165.2
    fp8_tflops: 330.3
    memory_gb_s: 1008
    link_gb_s: 31
    power_w: 450
    quotes: {runpod: 0.34, vastai: 0.3622}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  RTX-5090:
    family: geforce
    memory_mib: 32607
    bf16_tflops: 209.5
    fp16_tflops: 209.5
    fp8_tflops: 419
    memory_gb_s: 1792
    link_gb_s: 63
    power_w: 575
    quotes: {runpod: 0.69, vastai: 0.4896}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  RTX-6000-Ada:
    family: ada
    memory_mib: 49140
    bf16_tflops: 364.2
    fp16_tflops: 364.2
    fp8_tflops: 728.5
    memory_gb_s: 960
    link_gb_s: 31
    power_w: 300
    quotes: {datacrunch: 1.4975, digitalocean: 1.57, runpod: 0.74, vastai: 0.6022}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  RTX-PRO-6000:
    # Workstation Edition. The Max-Q gives 438.9 TFLOP/s at 300 W.
    family: blackwell-pcie
    memory_mib: 97887
    bf16_tflops: 503.8
    fp16_tflops: 503.8
    fp8_tflops: 1007.6
    memory_gb_s: 1792
    link_gb_s: 63
    power_w: 600
    quotes: {runpod: 1.69, vastai: 1.0681}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); voidful/gpu-info-api@03a6b34:gpu.json; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  RTX-A6000:
    family: ampere-pcie
    memory_mib: 49140
    bf16_tflops: 154.8
    fp16_tflops: 154.8
    memory_gb_s: 768
    link_gb_s: 31
    power_w: 300
    assumed: [memory_mib, memory_gb_s, link_gb_s, power_w]
    quotes: {datacrunch: 0.828, lambdalabs: 1.09, runpod: 0.33, vastai: 0.4044}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS); pytorch/torchtitan@b5bcd76c6:torchtitan/tools/utils.py"
  A40:
    family: ampere-pcie
    memory_mib: 46068
    bf16_tflops: 149.7
    fp16_tflops: 149.7
    memory_gb_s: 696
    link_gb_s: 31
    power_w: 300
    assumed: [memory_mib, memory_gb_s, link_gb_s, power_w]
    quotes: {runpod: 0.59, vastai: 0.4815}
    price_date: "2026-11-01"
    source: "IST-DASLab/llmq@b77d969:src/utilities/sol.cpp (TFLOPS)"
  A100-40GB:
    family: ampere
    memory_mib: 40960
    bf16_tflops: 312
    fp16_tflops: 312
    memory_gb_s: 1555
    link_gb_s: 300
    power_w: 400
    quotes: {datacrunch: 1.6087, lambdalabs: 1.99, runpod: 1.0, vastai: 0.5778}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; cli99/llm-analysis@d841e40:llm_analysis/gpu_configs; memory: public nvidia-smi listings"
  A100-80GB:
    family: ampere
    memory_mib: 81920
    bf16_tflops: 312
    fp16_tflops: 312
    memory_gb_s: 2039
    link_gb_s: 300
    power_w: 400
    quotes: {datacrunch: 2.2475, lambdalabs: 2.79, runpod: 1.39}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; cli99/llm-analysis@d841e40:llm_analysis/gpu_configs; memory: public nvidia-smi listings"
  H100-PCIe:
    family: hopper
    memory_mib: 81559
    bf16_tflops: 756
    fp16_tflops: 756
    fp8_tflops: 1513
    memory_gb_s: 2000
    link_gb_s: 63
    power_w: 350
    matmul_share: 0.55
    network_gbit_s: 100
    quotes: {lambdalabs: 3.29, runpod: 1.99, vastai: 2.8473}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; voidful/gpu-info-api@03a6b34:gpu.json; memory: public nvidia-smi listings"
  H100-SXM:
    family: hopper
    device_name: H100 HBM3
    memory_mib: 81559
    bf16_tflops: 989
    fp16_tflops: 989
    fp8_tflops: 1979
    memory_gb_s: 3350
    link_gb_s: 450
    power_w: 700
    quotes: {datacrunch: 4.7925, digitalocean: 4.41, lambdalabs: 3.99, runpod: 2.69, vastai: 1.9378}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  H100-NVL:
    # Its NVLink bridge joins pairs only, so a larger ring runs at the PCIe rate.
    family: hopper
    memory_mib: 95830
    bf16_tflops: 835
    fp16_tflops: 835
    fp8_tflops: 1670
    memory_gb_s: 3900
    link_gb_s: 63
    power_w: 400
    matmul_share: 0.55
    network_gbit_s: 100
    assumed: [fp16_tflops, fp8_tflops, link_gb_s]
    quotes: {runpod: 2.59, vastai: 3.1465}
    price_date: "2026-11-01"
    source: "pytorch/torchtitan@b5bcd76c6:torchtitan/tools/utils.py; stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; https://www.aiminingco.com/gpu/h100-nvl/specs (bandwidth, link); memory: public nvidia-smi listings"
  H100-96GB-HBM2e:
    # A 500 W part that is not sold. Its true peak and link rate are unpublished.
    family: hopper
    memory_mib: 97871
    bf16_tflops: 989
    fp16_tflops: 989
    fp8_tflops: 1979
    memory_gb_s: 2400
    link_gb_s: 300
    power_w: 500
    matmul_share: 0.63
    for_sale: false
    assumed: [bf16_tflops, fp16_tflops, fp8_tflops, link_gb_s]
    source: "pytorch/torchtitan@b5bcd76c6:benchmarks/llama3_h100_202412_torchtitan.md"
  H200:
    family: hopper
    memory_mib: 143771
    bf16_tflops: 989
    fp16_tflops: 989
    fp8_tflops: 1979
    memory_gb_s: 4800
    link_gb_s: 450
    power_w: 700
    quotes: {datacrunch: 6.25, digitalocean: 4.47, runpod: 3.59}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  B200:
    family: blackwell
    memory_mib: 183359
    bf16_tflops: 2250
    fp16_tflops: 2250
    fp8_tflops: 4500
    memory_gb_s: 8000
    link_gb_s: 900
    power_w: 1000
    quotes: {datacrunch: 8.8688, lambdalabs: 6.69, runpod: 5.98, vastai: 7.5021}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; mlcommons/inference_results_v6.0:closed/Nebius/systems/nebius_b200_n1.json (power); memory: public nvidia-smi listings"
  GB200:
    family: blackwell
    memory_mib: 189471
    bf16_tflops: 2500
    fp16_tflops: 2500
    fp8_tflops: 5000
    memory_gb_s: 8000
    link_gb_s: 900
    power_w: 1200
    gpus_per_node: 4
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; memory: public nvidia-smi listings"
  B300:
    family: blackwell
    memory_mib: 275040
    bf16_tflops: 2250
    fp16_tflops: 2250
    fp8_tflops: 4500
    memory_gb_s: 8000
    link_gb_s: 900
    power_w: 1100
    assumed: [power_w]
    quotes: {datacrunch: 11.35, runpod: 6.94, vastai: 8.5014}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; pytorch/torchtitan@b5bcd76c6:torchtitan/tools/utils.py; memory: public nvidia-smi listings"
  MI250X:
    # One of the two devices on a card, as software sees it.
    family: cdna
    memory_mib: 65536
    bf16_tflops: 191.5
    fp16_tflops: 191.5
    memory_gb_s: 1640
    link_gb_s: 175
    power_w: 280
    network_gbit_s: 100
    assumed: [memory_mib]
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md; pytorch/torchtitan@b5bcd76c6:torchtitan/tools/utils.py"
  MI300X:
    family: cdna
    memory_mib: 196608
    bf16_tflops: 1300
    fp16_tflops: 1300
    fp8_tflops: 2610
    memory_gb_s: 5300
    link_gb_s: 448
    power_w: 750
    assumed: [memory_mib]
    quotes: {digitalocean: 2.59, runpod: 2.39}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md"
  MI325X:
    family: cdna
    memory_mib: 262144
    bf16_tflops: 1300
    fp16_tflops: 1300
    fp8_tflops: 2610
    memory_gb_s: 6000
    link_gb_s: 448
    power_w: 1000
    assumed: [memory_mib]
    quotes: {digitalocean: 3.8}
    price_date: "2026-11-01"
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md"
  MI355X:
    family: cdna
    memory_mib: 294912
    bf16_tflops: 2500
    fp16_tflops: 2500
    fp8_tflops: 5000
    memory_gb_s: 8000
    link_gb_s: 535.5
    power_w: 1400
    assumed: [memory_mib]
    source: "stas00/ml-engineering@744d01e:compute/accelerator/README.md,network/README.md"
