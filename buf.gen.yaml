# `buf generate` writes Go and Java stubs. Its four plug-ins must be on the PATH: see examples/.
version: v2
plugins:
  - local: protoc-gen-go
    out: examples/go/gen
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: examples/go/gen
    opt: paths=source_relative
  - protoc_builtin: java
    out: build/java
  - local: protoc-gen-grpc-java
    out: build/java
