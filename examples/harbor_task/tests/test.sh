#!/bin/bash
answers=$(for year in 1900 2000 2023 2024; do /app/leap $year; done)
echo "The answers were:" $answers
[[ $answers == $'no\nyes\nno\nyes' ]] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
