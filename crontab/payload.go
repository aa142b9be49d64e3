package crontab

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"strconv"
	"strings"

	"github.com/titanous/json5"
)

// parsePayload turns a JSON5 object into JSON. No text is the empty object.
func parsePayload(text string) (json.RawMessage, error) {
	if text == "" {
		return json.RawMessage("{}"), nil
	}
	if text[0] != '{' {
		return nil, fmt.Errorf("want only ?options and a {payload} after the task, in that order, found %.40q", text)
	}
	// Only Unmarshal notices text after the object, and only a Decoder keeps numbers exact.
	if err := json5.Unmarshal([]byte(text), &struct{}{}); err != nil {
		return nil, fmt.Errorf("payload is not a JSON5 object on one line: %w", err)
	}
	var object map[string]any
	decoder := json5.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&object); err != nil {
		return nil, fmt.Errorf("payload: %w", err)
	}
	delete(object, "_cron") // each tick sets it

	payload, err := json.Marshal(withJSONNumbers(object))
	if err != nil {
		return nil, fmt.Errorf("payload: %w", err)
	}
	if !json.Valid(payload) {
		return nil, errors.New("payload is nested too deeply")
	}
	return payload, nil
}

// withJSONNumbers replaces JSON5's numbers, in place, with values that marshal as they do
// in JavaScript: 1.0 as 1, 0x10 as 16, NaN and Infinity as null. Integers aren't rounded.
func withJSONNumbers(value any) any {
	switch v := value.(type) {
	case map[string]any:
		for key, member := range v {
			v[key] = withJSONNumbers(member)
		}
	case []any:
		for i, element := range v {
			v[i] = withJSONNumbers(element)
		}
	case json5.Number:
		if integer, ok := new(big.Int).SetString(string(v), 0); ok {
			return integer
		}
		f, err := strconv.ParseFloat(string(v), 64)
		if errors.Is(err, strconv.ErrSyntax) {
			return json.Number(v) // the decoder let it through, and Marshal will name it
		}
		return withJSONNumbers(f)
	case float64:
		if math.IsNaN(v) || math.IsInf(v, 0) {
			return nil
		}
	}
	return value
}
