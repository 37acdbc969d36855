package otellimit_test

import (
	"log"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/otellimit"
)

func Example() {
	limiter, _ := tokenbucket.NewLocal(tokenbucket.WithObserver(otellimit.AddEvent))
	if _, err := otellimit.Register(limiter, nil); err != nil {
		log.Print(err)
	}
	defer limiter.Close()
}
