#!/usr/bin/env bash
# Rebuilds one table of docs/results.md, as text, JSON and HTML.
#
#     benchmarks/tables.sh TABLE MRDA_DIRECTORY AMI_DIRECTORY EXCERPTS_MANIFEST OUTPUT_DIRECTORY
set -euo pipefail
table=$1 mrda=$2 ami=$3 manifest=$4 output=$5
mkdir -p "$output"

evaluate() {
    local name=$1
    shift
    streamer evaluate "$@" ${JOBS:+--jobs "$JOBS"} --force \
        --json "$output/$name.json" --html "$output/$name.html"
}

case $table in
mrda)
    evaluate mrda-neural "$mrda" --commit fast balanced accurate offline
    ;;
ami)
    evaluate ami-neural "$ami" --commit fast balanced accurate offline
    ;;
a-star)
    evaluate mrda-papers "$mrda" --scorer ngram dbn
    evaluate mrda-tunings "$mrda" --scorer ngram --tuning dser nist_su --commit offline
    ;;
dbn)
    evaluate ami-papers "$ami" --scorer dbn
    evaluate ami-ngram "$ami" --scorer ngram --commit balanced
    evaluate ami-setups "$ami" --scorer dbn --tuning flm iflm1 iflm2 hybrid --commit offline
    ;;
leaks)
    for leaks in "" stretched_times punctuation one_sequence "stretched_times punctuation one_sequence"; do
        name=leak-${leaks// /-}
        read -ra leak_options <<<"${leaks:+--ami-leak $leaks}"
        streamer train dbn "$ami" "$mrda" --tuning-words 300 --force \
            --output "$output/$name" "${leak_options[@]}"
        evaluate "$name" "$ami" --model "$output/$name/dbn/ami.json" --tuning iflm2 iflm2_extended \
            --commit offline --meetings ES2004 IS1009 "${leak_options[@]}"
    done
    ;;
simulated)
    evaluate simulated "$mrda" --words simulated=0.4 --commit balanced --scorer ngram neural
    ;;
audio)
    evaluate audio "$ami" --words {excerpts,bleed,room}="$manifest" --commit balanced \
        --recogniser vosk both whisper --whisper-model base.en small.en --voices off
    ;;
voices)
    room=("$ami" --words room="$manifest" --commit balanced)
    evaluate voices "${room[@]}" --recogniser vosk both --voices off auto --hindsight on off
    evaluate voices-enrolled "${room[@]}" --hindsight off --enrol-seconds 5
    ;;
*)
    echo "Tables: mrda ami a-star dbn leaks simulated audio voices" >&2
    exit 2
    ;;
esac
