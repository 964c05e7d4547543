name: Hayase bench
description: Measures a base against a head, writes the table to the job's summary, and fails on a loss.

inputs:
  base:
    description: The commit to build as the base. By default a recent one of the checkout.
    default: ""
  base-binary:
    description: A build of hayase to take as the base, in place of building one.
    default: ""
  head-binary:
    description: A build of hayase to take as the head, in place of building the checkout.
    default: ""
  base-args:
    description: More flags of `hayase bench` for the base, separated by spaces.
    default: ""
  head-args:
    description: The same for the head.
    default: ""
  workloads:
    description: Names or files, separated by spaces.
    default: bulk unbatched latency
  rounds:
    description: Pairs of runs for each workload.
    default: "8"
  duration:
    description: The measured time of a run.
    default: 1s
  fail-on-loss:
    description: The loss of rate, or the rise in CPU time for a record, that fails, in percent.
    default: "4"
  fail-on-latency:
    description: The rise of p50 or p99 that fails, in percent.
    default: "50"
  in-turn:
    description: Whether to run the two one after the other, and not at the same time.
    default: "false"

runs:
  using: composite
  steps:
    - shell: bash
      env:
        BASE: ${{ inputs.base }}
        BASE_BINARY: ${{ inputs.base-binary }}
        HEAD_BINARY: ${{ inputs.head-binary }}
        BASE_ARGS: ${{ inputs.base-args }}
        HEAD_ARGS: ${{ inputs.head-args }}
        WORKLOADS: ${{ inputs.workloads }}
        ROUNDS: ${{ inputs.rounds }}
        DURATION: ${{ inputs.duration }}
        LOSS: ${{ inputs.fail-on-loss }}
        LATENCY: ${{ inputs.fail-on-latency }}
        IN_TURN: ${{ inputs.in-turn }}
      run: |
        options=(--base-binary "$BASE_BINARY" --new-binary "$HEAD_BINARY" --base-args "$BASE_ARGS" --new-args "$HEAD_ARGS"
          --workloads "$WORKLOADS" --rounds "$ROUNDS" --duration "$DURATION" --threshold "$LOSS" --latency-threshold "$LATENCY")
        [[ $IN_TURN != true ]] || options+=(--in-turn)
        "$GITHUB_ACTION_PATH/../../../ci/throughput" "${options[@]}" ${BASE:+"$BASE"}
