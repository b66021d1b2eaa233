package main

import (
	"encoding/json"
	"io"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

func addJSONFlag(cmd *cobra.Command, target *bool) {
	cmd.Flags().BoolVar(target, "json", false, "print JSON")
}

// printJSON writes a value on one line.
func printJSON(w io.Writer, value any) error {
	if message, ok := value.(proto.Message); ok {
		value = jsonObject(message.ProtoReflect())
	}
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// jsonObject differs from protojson in writing 64-bit integers as numbers, so
// that scripts can add and compare them, and in being stable from run to run.
func jsonObject(message protoreflect.Message) map[string]any {
	object := map[string]any{}
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name, value := string(field.Name()), message.Get(field)
		switch {
		case name == "next_page_token": // every page is printed
		case field.HasPresence() && !message.Has(field):
			object[name] = nil
		case field.IsMap():
			entries := map[string]any{}
			value.Map().Range(func(key protoreflect.MapKey, entry protoreflect.Value) bool {
				entries[key.String()] = jsonValue(field.MapValue(), entry)
				return true
			})
			object[name] = entries
		case field.IsList():
			items := make([]any, value.List().Len())
			for j := range items {
				items[j] = jsonValue(field, value.List().Get(j))
			}
			object[name] = items
		default:
			object[name] = jsonValue(field, value)
		}
	}
	return object
}

func jsonValue(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	switch field.Kind() {
	case protoreflect.MessageKind:
		return jsonObject(value.Message())
	case protoreflect.BytesKind:
		return append([]byte{}, value.Bytes()...)
	case protoreflect.EnumKind:
		if known := field.Enum().Values().ByNumber(value.Enum()); known != nil {
			return known.Name()
		}
	}
	return value.Interface()
}
