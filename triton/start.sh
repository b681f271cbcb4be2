#!/bin/sh
# Runs Triton with HTTP on loopback, and nothing else.   Usage: start.sh SERVER BACKENDS REPOSITORY PORT [OPTION...]
set -eu
server=$1 backends=$2 repository=$3 port=$4
shift 4
# The variable keeps the server's AWS client from looking for a cloud's metadata service.
AWS_EC2_METADATA_DISABLED=true exec "$server" --backend-directory="$backends" --model-repository="$repository" \
    --http-address=127.0.0.1 --http-port="$port" \
    --allow-grpc=false --allow-metrics=false --allow-sagemaker=false --allow-vertex-ai=false "$@"
