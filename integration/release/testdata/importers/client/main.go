// Command client appends two records through the generated client.
package main

import (
	"context"
	"fmt"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	tiercelv1 "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func main() {
	conn, err := grpc.NewClient(os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		panic(err)
	}
	defer conn.Close()
	reply, err := tiercelv1.NewLogServiceClient(conn).Append(context.Background(), &tiercelv1.AppendRequest{
		Topic: "events", Records: []*tiercelv1.Record{{Value: []byte("tea")}, {Value: []byte("milk")}},
	})
	if err != nil {
		panic(err)
	}
	fmt.Println(reply.LastOffset)
}
