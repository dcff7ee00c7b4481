module twinpod

go 1.22
