package grpclimit_test

import (
	"google.golang.org/grpc"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/grpclimit"
)

func Example() {
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()

	limit := tokenbucket.PerSecond(100)
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(grpclimit.UnaryServerInterceptor(limiter, limit)),
		grpc.ChainStreamInterceptor(grpclimit.StreamServerInterceptor(limiter, limit)),
	)
	server.Stop()
}
